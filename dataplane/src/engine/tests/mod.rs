//! The core on real SQLite and a fake clock.

mod damage;
mod faulty_disk;
mod model;
mod power;
mod queue;
mod rig;
mod scheduling;
mod storage;
