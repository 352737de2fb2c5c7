//! Measurements other than a flow of messages.

pub mod backlog;
pub mod floor;
pub mod idle;
pub mod tools;
