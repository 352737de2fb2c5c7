//! Turnout's resources, and the routing, policy and rendering they compile to. No I/O.

mod key;
pub mod resources;

pub use key::{Key, KeyError, SecretBytes, parse_keys};
pub use resources::*;
