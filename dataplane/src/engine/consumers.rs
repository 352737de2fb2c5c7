//! Who is receiving, and how much each will still take.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use turnout_model::Capabilities;
use turnout_wire::{Address, Credit, Delivery, Text};

use super::{Selector, Sink, Subscribe, backlog::Span, command::ConsumerId};

pub struct Consumer {
    /// A destination, or a protocol with its colon.
    selector: Text,
    pub owner: Text,
    pub lease: Option<Duration>,
    pub capabilities: Capabilities,
    pub messages: u64,
    /// Below zero after a message that overdrew it.
    pub bytes: i64,
    pub sink: Sink,
    /// What this turn has given it so far.
    pub deliveries: Vec<Delivery>,
    pub(super) spans: Vec<Span>,
}

impl Consumer {
    pub fn has_credit(&self) -> bool {
        self.messages > 0 && self.bytes > 0
    }
}

/// The consumers with one selector.
#[derive(Default)]
struct Group {
    members: usize,
    /// Of the member that joined last.
    capabilities: Capabilities,
    /// Those with credit, next first.
    hungry: VecDeque<ConsumerId>,
}

#[derive(Default)]
pub struct Consumers {
    by_id: HashMap<ConsumerId, Consumer>,
    groups: HashMap<Text, Group>,
}

/// Whether `selector`, which is a destination or a protocol with its colon, covers `destination`.
pub fn selects(selector: &str, destination: &Address) -> bool {
    selectors(destination).contains(&selector)
}

pub fn selectors(destination: &Address) -> [&str; 2] {
    [destination.as_str(), &destination.as_str()[..=destination.protocol().len()]]
}

impl Consumers {
    /// It starts without credit.
    pub fn add(&mut self, id: ConsumerId, subscribe: Subscribe, sink: Sink) {
        let Subscribe { selector, owner, lease, capabilities, .. } = subscribe;
        let selector: Text = match selector {
            Selector::Destination(address) => address.into(),
            Selector::Protocol(name) => format!("{name}:").into(),
        };
        let group = self.groups.entry(selector.clone()).or_default();
        group.members += 1;
        group.capabilities = capabilities;
        let (deliveries, spans) = Default::default();
        self.by_id.insert(
            id,
            Consumer { selector, owner, lease, capabilities, messages: 0, bytes: 0, sink, deliveries, spans },
        );
    }

    pub fn remove(&mut self, id: ConsumerId) {
        let Some(consumer) = self.by_id.remove(&id) else { return };
        let Some(group) = self.groups.get_mut(&consumer.selector) else { return };
        group.hungry.retain(|other| *other != id);
        group.members -= 1;
        if group.members == 0 {
            self.groups.remove(&consumer.selector);
        }
    }

    /// Returns the consumer's selector if it can now take deliveries and could not before.
    pub fn grant(&mut self, id: ConsumerId, credit: Credit) -> Option<Text> {
        let consumer = self.by_id.get_mut(&id)?;
        let had_credit = consumer.has_credit();
        consumer.messages = consumer.messages.saturating_add(credit.messages.into());
        consumer.bytes = consumer.bytes.saturating_add_unsigned(credit.bytes);
        if had_credit || !consumer.has_credit() {
            return None;
        }
        self.groups.get_mut(&consumer.selector)?.hungry.push_back(id);
        Some(consumer.selector.clone())
    }

    pub fn ids(&self) -> Vec<ConsumerId> {
        self.by_id.keys().copied().collect()
    }

    pub fn find(&mut self, id: ConsumerId) -> Option<&mut Consumer> {
        self.by_id.get_mut(&id)
    }

    /// Each selector, how many consumers have it, and those of them with credit, next first.
    pub fn groups(&self) -> impl Iterator<Item = (&Text, usize, &VecDeque<ConsumerId>)> {
        self.groups.iter().map(|(selector, group)| (selector, group.members, &group.hungry))
    }

    /// Takes deliveries off a consumer's credit, and ends its turn, wherever it stands in line.
    pub fn charge(&mut self, id: ConsumerId, cost: Credit) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        consumer.messages = consumer.messages.saturating_sub(cost.messages.into());
        consumer.bytes = consumer.bytes.saturating_sub_unsigned(cost.bytes);
        let Some(group) = self.groups.get_mut(&consumer.selector) else { return };
        group.hungry.retain(|other| *other != id);
        group.hungry.extend(consumer.has_credit().then_some(id));
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn count(&self, destination: &Address) -> usize {
        selectors(destination)
            .iter()
            .filter_map(|selector| self.groups.get(*selector))
            .map(|group| group.members)
            .sum()
    }

    /// What a delivery would likely meet. With nobody receiving, no limits are known.
    pub fn capabilities(&self, destination: &Address) -> Capabilities {
        let group = selectors(destination).iter().find_map(|selector| self.groups.get(*selector));
        group.map(|group| group.capabilities).unwrap_or_default()
    }

    /// The consumer whose turn it is.
    pub fn next_for(&self, destination: &Address) -> Option<ConsumerId> {
        selectors(destination).iter().find_map(|selector| self.groups.get(*selector)?.hungry.front().copied())
    }

    /// Passes the turn on to the first consumer that is `able`, and says whether there is one.
    pub fn skip_to(&mut self, destination: &Address, able: impl Fn(&Consumer) -> bool) -> bool {
        let next = self.next_for(destination).and_then(|id| self.by_id.get(&id));
        let Some(group) = next.and_then(|next| self.groups.get_mut(&next.selector)) else { return false };
        let place = group.hungry.iter().position(|id| self.by_id.get(id).is_some_and(&able));
        place.map(|place| group.hungry.rotate_left(place)).is_some()
    }

    /// Ends the turn of the consumer that `next_for` gave.
    pub fn rotate(&mut self, id: ConsumerId) {
        let Some(consumer) = self.by_id.get(&id) else { return };
        let Some(group) = self.groups.get_mut(&consumer.selector) else { return };
        group.hungry.pop_front();
        if consumer.has_credit() {
            group.hungry.push_back(id);
        }
    }

    pub fn get(&mut self, id: ConsumerId) -> &mut Consumer {
        self.by_id.get_mut(&id).expect("no consumer leaves during a dispatch")
    }
}
