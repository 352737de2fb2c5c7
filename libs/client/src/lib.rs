//! The async client for a Turnout switch, over the link protocol.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//! use turnout_client::{Client, Flow, Options, wire::{Credit, Message}};
//!
//! let client = Client::connect(Options::new("localhost:8900")).await?;
//! let outcome = client.publish(&"app:shop".parse()?, Message::new("hello")).await?.await?;
//!
//! let flow = Flow::Prefetch(Credit { messages: 100, bytes: 1 << 20 });
//! let mut orders = client.subscribe("app:billing".parse()?, Duration::from_secs(30), flow).await?;
//! let batch = orders.next().await?;
//! println!("{outcome:?}, and {} deliveries", batch.deliveries.len());
//! batch.ack();
//! client.close().await?;
//! # Ok(()) }
//! ```
//!
//! A [`Client`] and its [`Subscription`]s send commands to one task, the driver, which owns the
//! connection and replaces it when it breaks. What must outlive a connection is in the session: an
//! outbox of unanswered batches, and an inbox for each subscription. [`net`] puts frames on sockets,
//! for servers too.

mod client;
mod driver;
mod error;
mod inbox;
pub mod net;
mod options;
mod outbox;
mod session;
mod subscription;

pub use client::{Client, Status};
pub use error::Error;
pub use options::{Authority, Options};
pub use subscription::{Batch, Flow, Settler, Subscription};
pub use turnout_wire as wire;
