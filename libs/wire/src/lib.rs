//! What travels between Turnout and its peers. No sockets: bytes, time and randomness are arguments.
//!
//! A [`Message`] is published from an [`Address`], is answered with an [`Outcome`], and reaches each
//! receiver as a [`Delivery`], which the receiver ends with a [`Settlement`].
//!
//! On a connection, a [`handshake`] comes first and [`frame`]s follow. EDRI's frames carry opaque
//! bodies, and ours carry the messages of [`link`]. RelayFabric's [`plugin`]s have frames of their own.

mod address;
pub mod codec;
mod delivery;
mod fault;
pub mod frame;
pub mod handshake;
pub mod link;
mod message;
mod outcome;
pub mod plugin;

pub use address::{Address, AddressError};
pub use bytes::{Bytes, BytesMut};
pub use delivery::{Credit, Delivery, Settlement};
pub use fault::{Code, Fault};
pub use message::{Attachment, Message, Priority};
pub use outcome::{Outcome, Refusal};
pub use uuid::Uuid;

/// Text that is cheap to clone. Most names fit inside it, and so cost no allocation or reference count.
pub type Text = smol_str::SmolStr;
