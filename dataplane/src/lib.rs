//! The data plane: a store-and-forward switch, and its command line.
//!
//! `serve` assembles a running [`switch::Switch`]. Its `engine` is the queue, on a `store` or on `jetstream`. Every
//! interface around it only translates: it publishes batches, and leases and settles deliveries.

mod access;
mod admin;
pub mod cli;
mod cluster;
mod edri;
mod engine;
mod followers;
mod http;
mod jetstream;
mod link;
mod listen;
mod manifests;
mod memory;
mod metrics;
mod serve;
mod sidecar;
mod status;
mod store;
mod stores;
mod switch;
mod tls;
mod transports;
mod watch;
