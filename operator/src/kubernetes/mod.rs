//! Everything that talks to the API server. It fetches and writes, and decides nothing about switches.

mod api;
mod drift;
mod kind;
mod leader;
mod objects;
pub mod watch;

pub use api::{Api, ApiError};
pub use kind::{Kind, ObjectId};
pub use leader::Election;
pub use objects::{Cache, Objects, is_ours, secret_data};
