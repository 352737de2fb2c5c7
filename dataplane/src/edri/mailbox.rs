//! Handing a router what waits for it, and settling what it has taken.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::BufMut;
use futures_util::StreamExt;
use tokio::time::Instant;
use turnout_client::net::FrameWriter;
use turnout_model::Capabilities;
use turnout_wire::{Bytes, Credit, Delivery, Settlement, Text, Uuid, frame::FrameType};

use super::{DELIVERY_ID_BYTES, hub::Seat, registry::Router};
use crate::{
    engine::{Selector, Settler, Subscribe, Subscription},
    memory::Output,
    switch::Switch,
};

/// What may be on its way to a router and not yet taken.
const WINDOW: Credit = Credit { messages: 4096, bytes: 4 << 20 };
/// More is written only while less than this waits for the socket.
const MAX_BACKLOG_BYTES: usize = 256 * 1024;
const PAUSE_WHILE_THE_STORE_IS_DOWN: Duration = Duration::from_millis(500);

struct Written {
    id: Uuid,
    receipt: u64,
    bytes: usize,
}

pub struct Mailbox {
    switch: Switch,
    router: Arc<Router>,
    line: Text,
    /// Version 2: frames carry a delivery id, and are taken when it is ACKed.
    has_acks: bool,
    /// `Err` until the time at which to subscribe.
    subscription: Result<Subscription, Instant>,
    /// Peers' DEMANDS from the registry, which go ahead of deliveries.
    demands: VecDeque<Bytes>,
    written: VecDeque<Written>,
    settler: Settler,
    freed: Credit,
}

impl Mailbox {
    pub fn new(seat: &Seat, has_acks: bool, demands: Vec<Bytes>) -> Self {
        seat.router.pace().silent_since = None;
        let mut mailbox = Self {
            switch: seat.hub.switch.clone(),
            router: seat.router.clone(),
            line: seat.line.name.clone(),
            has_acks,
            subscription: Err(Instant::now()),
            demands: demands.into(),
            written: VecDeque::new(),
            // Not the SwitchSecret's name, under which its token could settle these over HTTP.
            settler: Settler::new(&seat.hub.switch.engine, seat.router.mailbox.clone().into()),
            freed: Credit::default(),
        };
        mailbox.subscribe();
        mailbox
    }

    fn subscribe(&mut self) {
        // A Connector reconnects for ever over a frame that is past its limit, id included.
        let id_bytes = if self.has_acks { DELIVERY_ID_BYTES } else { 0 };
        let max_body = self.switch.config().settings.max_message.saturating_sub(id_bytes);
        self.subscription = Ok(self.switch.engine.subscribe(Subscribe {
            selector: Selector::Destination(self.router.mailbox.clone()),
            owner: self.settler.owner(),
            lease: None,
            capabilities: Capabilities { max_payload: Some(max_body), attachments: false },
            credit: WINDOW,
        }));
    }

    /// `whole` says that these are all the DEMANDS that the router needs.
    pub fn tell(&mut self, demands: Vec<Bytes>, whole: bool) {
        if whole {
            self.demands.clear();
        }
        self.demands.extend(demands);
    }

    pub fn has_room(writer: &FrameWriter) -> bool {
        writer.backlog() < MAX_BACKLOG_BYTES
    }

    /// The next deliveries to `write`; none if only DEMANDS are due. It can be cancelled.
    pub async fn next(&mut self) -> Vec<Delivery> {
        while self.demands.is_empty() {
            match &mut self.subscription {
                Ok(subscription) => match subscription.next().await {
                    Some(deliveries) => return deliveries,
                    None => {
                        // The store was reopened, and the leases are void.
                        (self.written, self.freed) = Default::default();
                        self.router.pace().silent_since = None;
                        self.subscription = Err(Instant::now() + PAUSE_WHILE_THE_STORE_IS_DOWN);
                    }
                },
                Err(due) => {
                    Box::pin(tokio::time::sleep_until(*due)).await;
                    self.subscribe();
                }
            }
        }
        Vec::new()
    }

    pub fn write(&mut self, deliveries: Vec<Delivery>, writer: &mut FrameWriter, output: &mut Output) {
        let _until_queued = self.subscription.as_mut().map(Subscription::take_charge).ok();
        while Self::has_room(writer)
            && let Some(demands) = self.demands.pop_front()
        {
            self.queue_frame(writer, Uuid::from_u128(rand::random()), &demands);
        }
        for Delivery { receipt, message, .. } in deliveries {
            let written = Written { id: message.id.unwrap_or_default(), receipt, bytes: message.size() };
            // A notice for an earlier connection could only make the router send to the dead, or repeat itself.
            if !message.sender.is_empty() && message.sender != self.line {
                self.take(written);
                continue;
            }
            self.queue_frame(writer, written.id, &message.body);
            self.written.push_back(written);
        }
        output.count(writer);
        if !self.written.is_empty() {
            self.router.pace().silent_since.get_or_insert_with(Instant::now);
        }
    }

    fn queue_frame(&self, writer: &mut FrameWriter, id: Uuid, body: &[u8]) {
        writer.queue_with(FrameType::Event, Uuid::nil(), |out| {
            if self.has_acks {
                out.put_slice(id.as_bytes());
            }
            out.put_slice(body);
        });
    }

    /// An unknown id is ignored.
    pub fn acknowledged(&mut self, id: Uuid) {
        let position = self.written.iter().position(|written| written.id == id);
        if let Some(written) = position.and_then(|position| self.written.remove(position)) {
            self.take(written);
        }
    }

    /// All that was written has reached the socket, which is as much as version 1 ever says.
    pub fn flushed(&mut self) {
        if !self.has_acks {
            std::mem::take(&mut self.written).into_iter().for_each(|written| self.take(written));
        }
    }

    fn take(&mut self, Written { receipt, bytes, .. }: Written) {
        self.settler.settle(receipt, Settlement::Delivered);
        self.freed.messages += 1;
        self.freed.bytes += bytes as u64;
    }

    /// Tells the engine what the router has taken, and asks for as much again.
    pub fn settle(&mut self) {
        let (Ok(subscription), 1..) = (&self.subscription, self.freed.messages) else { return };
        let freed = std::mem::take(&mut self.freed);
        self.settler.flush();
        subscription.grant(freed);
        let mut pace = self.router.pace();
        pace.taken += u64::from(freed.messages);
        pace.silent_since = (!self.written.is_empty()).then(Instant::now);
        if self.written.is_empty() {
            self.written = VecDeque::new();
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.settle();
        self.router.pace().silent_since.get_or_insert_with(Instant::now);
    }
}
