//! Settling deliveries one by one, and telling the engine of many at once.

use turnout_wire::{Settlement, Text, link::Receipts};

use super::Engine;

/// Holds back what was delivered until it is flushed or dropped, since each command may wake the engine.
pub struct Settler {
    engine: Engine,
    owner: Text,
    delivered: Receipts,
}

impl Settler {
    pub fn new(engine: &Engine, owner: Text) -> Self {
        Self { engine: engine.clone(), owner, delivered: Receipts::default() }
    }

    pub fn owner(&self) -> Text {
        self.owner.clone()
    }

    pub fn settle(&mut self, receipt: u64, settlement: Settlement) {
        match settlement {
            Settlement::Delivered => self.delivered.push(receipt),
            other => self.engine.settle(self.owner(), Vec::from_iter(Some(receipt..receipt + 1)), other),
        }
    }

    pub fn flush(&mut self) {
        if !self.delivered.is_empty() {
            let receipts = std::mem::take(&mut self.delivered).ranges().collect();
            self.engine.settle(self.owner(), receipts, Settlement::Delivered);
        }
    }
}

impl Drop for Settler {
    fn drop(&mut self) {
        self.flush();
    }
}
