//! EDRI's switch, wire versions 1 and 2, on the engine.
//!
//! The `listener` authenticates a Connector and seats it in the `hub`, which keeps the `registry` of
//! routers on disk. A `session` then runs over the connection: frames come in through `intake`, the
//! `forwarder` publishes them to their targets' mailboxes, and `mailbox` writes out the router's own.
//! `overflow` decides what happens when a target has no room, and `replicas` adds the routers of other replicas.
//!
//! A mailbox is the destination `edri:SECRET/ROUTER`. DEMANDS and LAST_EVENTS, together *notices*, pass
//! through mailboxes too, which keeps them in order with events. But each is addressed to one
//! connection, so none waits for a router that is away.

mod carried;
mod counters;
mod environment;
mod forwarder;
mod hub;
mod intake;
mod listener;
mod mailbox;
mod overflow;
mod registry;
mod replicas;
mod session;
mod status;

pub use carried::Carried;
pub use environment::{Environment, Options};
pub use hub::Hub;
pub use listener::{Port, keep_alive, listen};
pub use session::TIME_TO_CLOSE;
pub use status::status;

/// What version 2 puts in front of a body.
pub const DELIVERY_ID_BYTES: usize = 16;
