//! The core on real SQLite and a fake clock.

mod model;
mod queue;
mod rig;
mod scheduling;
mod storage;
