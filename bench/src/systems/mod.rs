//! How each system is started, and the flows of messages that are measured through it.

pub mod bare;
pub mod edri;
pub mod jetstream;
pub mod manifests;
pub mod mosquitto;
pub mod plugin;
pub mod redis;
pub mod replicated;
pub mod sidecar;
pub mod switch;
pub mod turnout;

/// Who sends to whom.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Publishers, each with destinations of its own.
    pub groups: u32,
    /// Destinations of each message.
    pub fan_out: u32,
    /// Every message has an id, by which the system must recognise a duplicate.
    pub has_ids: bool,
}

impl Shape {
    pub const PAIR: Self = Self { groups: 1, fan_out: 1, has_ids: false };
}

/// As long as a UUID. A body starts with 16 bytes that no other has.
fn id_of(body: &[u8]) -> String {
    hex::encode(&body[..16])
}
