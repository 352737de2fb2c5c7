//! The replicated store: the queue in one NATS JetStream stream, shared by any number of replicas.
//!
//! The stream is a `journal`. Like the engine, a `replica` works in turns: it takes every waiting command,
//! decides what it can at the `Desk`, and appends one `entry` of operations. JetStream orders the entries
//! and keeps them on a quorum of its servers. Every replica reads them (`follower`) into a `ledger`: an
//! index of what is open, leased or dead, which holds no bodies and can be rebuilt from the stream.
//!
//! Whatever replicas could disagree on, such as who leases a message or which of two is the duplicate,
//! is settled by the order of entries. So they elect nobody and never talk to each other, and a message
//! is stored with all of its deliveries or not at all. The `cleaner` keeps the stream short.

mod chores;
mod cleaner;
mod connect;
mod entry;
mod follower;
mod handout;
mod inspect;
mod intake;
mod journal;
mod ledger;
mod replica;
mod settle;
mod turn;

pub use follower::Follower;
pub use replica::Replica;

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("JetStream does not answer, or has no quorum: {0}")]
    Unreachable(String),
    #[error("{0}")]
    Unusable(String),
    #[error("the stream no longer has message {0}")]
    Gone(u64),
    #[error("this replica was silent for so long that the others took over its leases")]
    GivenUp,
}
