//! What a plugin has received, on its way to the queue. A plugin hears no acknowledgement and never
//! resends, so what was read is stored in the end, and when the store is full the reading stops.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use turnout_wire::{Address, Message};

use crate::{
    engine::Engine,
    memory::Reservation,
    switch::Switch,
    transports::{Runs, add_to_runs},
};

/// How far reading may run ahead of the store. Until then, results and pongs get past waiting messages.
const ROOM_BYTES: usize = 512 << 10;
/// What a message costs beside its frame.
const OVERHEAD_BYTES: usize = 1024;

pub(super) struct Received {
    pub source: Address,
    pub message: Message,
    /// Of its frame.
    pub bytes: usize,
    pub memory: Reservation,
}

pub(super) type Room = OwnedSemaphorePermit;

/// What was put in is still stored after this is dropped.
pub(super) struct Inbox {
    room: Arc<Semaphore>,
    waiting: mpsc::UnboundedSender<(Received, Room)>,
}

impl Inbox {
    pub fn open(switch: &Switch) -> Self {
        let (waiting, receiver) = mpsc::unbounded_channel();
        switch.spawn(store(switch.engine.clone(), receiver));
        Self { room: Semaphore::new(ROOM_BYTES).into(), waiting }
    }

    fn cost(bytes: usize) -> u32 {
        (bytes + OVERHEAD_BYTES).min(ROOM_BYTES) as u32
    }

    pub fn room_now(&self, bytes: usize) -> Option<Room> {
        self.room.clone().try_acquire_many_owned(Self::cost(bytes)).ok()
    }

    /// A message larger than the inbox waits to have it all.
    pub async fn room(&self, bytes: usize) -> Room {
        self.room.clone().acquire_many_owned(Self::cost(bytes)).await.expect("it is never closed")
    }

    pub fn put(&self, received: Received, room: Room) {
        // The receiver lives as long as this sender.
        let _ = self.waiting.send((received, room));
    }
}

/// Each commit takes all that arrived during the one before.
async fn store(engine: Engine, mut waiting: mpsc::UnboundedReceiver<(Received, Room)>) {
    let mut batch = Vec::new();
    while waiting.recv_many(&mut batch, usize::MAX).await > 0 {
        let (mut runs, mut held) = (Runs::new(), Vec::with_capacity(batch.len()));
        for (Received { source, message, memory, .. }, room) in batch.drain(..) {
            held.push((memory, room));
            add_to_runs(&mut runs, source, message);
        }
        engine.publish_patiently(runs).await;
    }
}
