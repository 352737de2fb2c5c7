//! Deliveries, from their hand-over to the PUBACK that settles them.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use anyhow::Context;
use futures_util::StreamExt;
use mqtt_proto::{
    Encodable, Pid, QosPid, total_len,
    v5::{ConnackProperties, Puback, PubackReasonCode, Publish},
};
use tokio::time::Instant;
use turnout_model::{Capabilities, MqttVersion};
use turnout_wire::{Credit, Delivery, Settlement, Uuid};

use super::{broker::Broker, codec::reason, subscriptions::FIRST_PID, translate};
use crate::{
    engine::{Selector, Settler, Subscribe, Subscription},
    memory::time_to_send,
    switch::Switch,
    transports::lease_owner,
};

/// Publishes that await their PUBACK. An MQTT 5 broker may ask for fewer.
const WINDOW: u16 = 100;
const WINDOW_BYTES: u64 = 8 << 20;
const PUBACK_TIME: Duration = Duration::from_secs(20);

/// The messages that were in flight when a connection was lost. Hanging up is how some brokers refuse a
/// message, so each of these is next sent alone: if the broker hangs up again, that attempt has failed.
pub type Suspects = HashSet<Uuid>;

struct Parcel {
    receipt: u64,
    id: Uuid,
    publish: Publish,
}

pub struct Outbox {
    switch: Switch,
    settler: Settler,
    version: MqttVersion,
    max_packet: usize,
    subscription: Subscription,
    waiting: VecDeque<Parcel>,
    in_flight: VecDeque<Parcel>,
    last_pid: u16,
    last_progress: Instant,
    /// By what has been settled since the last [`Self::flush`].
    freed: Credit,
}

impl Outbox {
    pub fn new(switch: &Switch, broker: &Broker, limits: &ConnackProperties) -> Self {
        let owner = lease_owner(&broker.name);
        let window = limits.receive_max.map_or(WINDOW, |limit| limit.clamp(1, WINDOW));
        Self {
            subscription: switch.engine.subscribe(Subscribe {
                selector: Selector::Protocol(broker.name.clone()),
                owner: owner.clone(),
                lease: None,
                capabilities: Capabilities { attachments: false, ..Capabilities::default() },
                credit: Credit { messages: window.into(), bytes: WINDOW_BYTES },
            }),
            switch: switch.clone(),
            settler: Settler::new(&switch.engine, owner),
            version: broker.version,
            max_packet: limits.max_packet_size.map_or(usize::MAX, |limit| limit as usize),
            waiting: VecDeque::new(),
            in_flight: VecDeque::new(),
            last_pid: 0,
            last_progress: Instant::now(),
            freed: Credit::default(),
        }
    }

    /// Waits for the engine to hand over more. It is cancel-safe.
    pub async fn fill(&mut self) -> anyhow::Result<()> {
        let deliveries = self.subscription.next().await.context("the store is being reopened")?;
        for delivery in deliveries {
            let (receipt, id) = (delivery.receipt, delivery.message.id.unwrap_or_default());
            match self.packet_for(&delivery) {
                Ok(publish) => self.waiting.push_back(Parcel { receipt, id, publish }),
                Err(detail) => self.settle(receipt, delivery.message.size(), Settlement::Rejected { detail }),
            }
        }
        Ok(())
    }

    fn packet_for(&self, delivery: &Delivery) -> Result<Publish, String> {
        let publish = translate::publish(delivery, &self.switch.config(), self.version)?;
        match total_len(publish.encode_len()) {
            Ok(size) if size <= self.max_packet => Ok(publish),
            Ok(size) => {
                Err(format!("a packet of {size} bytes is over the broker's limit of {}", self.max_packet))
            }
            Err(_) => Err("the message is over MQTT's limit of 256 MiB".to_owned()),
        }
    }

    /// The publishes that may be sent now. They count as in flight.
    pub fn take(&mut self, suspects: &Suspects) -> Vec<Publish> {
        let mut taken = Vec::new();
        let is_suspect = |parcel: &Parcel| suspects.contains(&parcel.id);
        while let Some(mut next) = self.waiting.pop_front_if(|next| {
            self.in_flight.back().is_none_or(|last| !is_suspect(last) && !is_suspect(next))
        }) {
            if self.in_flight.is_empty() {
                self.last_progress = Instant::now();
            }
            next.publish.qos_pid = self.unused_pid();
            taken.push(next.publish.clone());
            self.in_flight.push_back(next);
        }
        taken
    }

    fn unused_pid(&mut self) -> QosPid {
        loop {
            self.last_pid = (self.last_pid + 1) % FIRST_PID;
            if let Ok(pid) = Pid::try_from(self.last_pid).map(QosPid::Level1)
                && self.in_flight.iter().all(|parcel| parcel.publish.qos_pid != pid)
            {
                return pid;
            }
        }
    }

    pub fn acknowledged(&mut self, ack: &Puback, suspects: &mut Suspects) {
        use PubackReasonCode::*;
        let position = self.in_flight.iter().position(|parcel| parcel.publish.qos_pid.pid() == Some(ack.pid));
        let Some(parcel) = position.and_then(|position| self.in_flight.remove(position)) else { return };
        let detail =
            || format!("the broker refused: {}", reason(ack.reason_code, &ack.properties.reason_string));
        let settlement = match ack.reason_code {
            Success | NoMatchingSubscribers => Settlement::Delivered,
            NotAuthorized | TopicNameInvalid | PayloadFormatInvalid => {
                Settlement::Rejected { detail: detail() }
            }
            _ => Settlement::Failed { detail: detail(), after: Duration::ZERO },
        };
        suspects.remove(&parcel.id);
        self.last_progress = Instant::now();
        self.settle(parcel.receipt, parcel.publish.payload.len(), settlement);
    }

    fn settle(&mut self, receipt: u64, bytes: usize, settlement: Settlement) {
        self.freed = Credit { messages: self.freed.messages + 1, bytes: self.freed.bytes + bytes as u64 };
        self.settler.settle(receipt, settlement);
    }

    /// Tells the engine of many PUBACKs at once.
    pub fn flush(&mut self) {
        self.settler.flush();
        if self.freed.messages > 0 {
            self.subscription.grant(std::mem::take(&mut self.freed));
        }
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn bytes_in_flight(&self) -> usize {
        self.in_flight.iter().map(|parcel| parcel.publish.payload.len()).sum()
    }

    pub fn is_overdue(&self) -> bool {
        self.has_in_flight()
            && self.last_progress.elapsed() > PUBACK_TIME + time_to_send(self.bytes_in_flight())
    }

    /// The connection is lost. All goes back with no attempt spent, unless the oldest publish is to blame.
    pub fn abandon(mut self, cause: &anyhow::Error, suspects: &mut Suspects) {
        let is_overdue = self.is_overdue();
        if let Some(parcel) =
            self.in_flight.pop_front_if(|oldest| is_overdue || suspects.contains(&oldest.id))
        {
            let detail = format!("no PUBACK: {cause:#}");
            self.settle(parcel.receipt, 0, Settlement::Failed { detail, after: Duration::ZERO });
            self.in_flight.push_front(parcel);
        }
        self.flush();
        // Those that expired or were buried are never acknowledged, so the set is bounded here.
        if suspects.len() > 10 * usize::from(WINDOW) {
            suspects.clear();
        }
        suspects.extend(self.in_flight.iter().map(|parcel| parcel.id));
    }
}
