//! A connection's subscriptions.
//!
//! A client may grant any credit, and then not read. So the engine is given only a window of that
//! credit, and more as deliveries leave for the socket. The rest of a backlog stays on disk.

use std::{future::poll_fn, task::Poll};

use futures_util::StreamExt;
use turnout_wire::{Address, Credit, Delivery};

use crate::{engine::Subscription, memory::Charge};

/// Shared among a connection's subscriptions. It is more than the engine hands over in one turn, since
/// a top-up arrives only when the next turn has begun.
const WINDOW: Balance = Balance { messages: 4096, bytes: 8 << 20 };

/// Bytes go below zero when a message overdraws them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Balance {
    messages: i64,
    bytes: i64,
}

/// A subscription's credit.
#[derive(Default)]
struct Valve {
    /// Granted by the client, and not yet passed on.
    held: Balance,
    /// Passed to the engine, and not yet taken back as deliveries.
    passed: Balance,
}

impl Valve {
    fn grant(&mut self, credit: Credit) {
        self.held.messages = self.held.messages.saturating_add(credit.messages.into());
        self.held.bytes = self.held.bytes.saturating_add_unsigned(credit.bytes);
    }

    fn spend(&mut self, cost: Credit) {
        self.passed.messages -= i64::from(cost.messages);
        self.passed.bytes = self.passed.bytes.saturating_sub_unsigned(cost.bytes);
    }

    /// The credit that now fits in one of `sharers` parts of the window.
    fn pass(&mut self, sharers: usize) -> Option<Credit> {
        let pass = |held: &mut i64, passed: &mut i64, window: i64| {
            let amount = ((window / sharers as i64).max(1) - *passed).clamp(0, *held);
            (*held, *passed) = (*held - amount, *passed + amount);
            amount
        };
        let credit = Credit {
            messages: pass(&mut self.held.messages, &mut self.passed.messages, WINDOW.messages) as u32,
            bytes: pass(&mut self.held.bytes, &mut self.passed.bytes, WINDOW.bytes) as u64,
        };
        (credit != Credit::default()).then_some(credit)
    }
}

struct Feed {
    id: u32,
    destination: Address,
    subscription: Subscription,
    valve: Valve,
}

#[derive(Default)]
pub struct Feeds {
    feeds: Vec<Feed>,
    /// Where the next look starts, so that a busy subscription starves no other.
    turn: usize,
}

impl Feeds {
    pub fn len(&self) -> usize {
        self.feeds.len()
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Address> {
        self.feeds.iter().map(|feed| &feed.destination)
    }

    pub fn contains(&self, id: u32) -> bool {
        self.position(id).is_some()
    }

    pub fn add(&mut self, id: u32, destination: Address, subscription: Subscription) {
        self.feeds.push(Feed { id, destination, subscription, valve: Valve::default() });
    }

    pub fn remove(&mut self, id: u32) -> Option<Subscription> {
        self.position(id).map(|index| self.feeds.swap_remove(index).subscription)
    }

    pub fn remove_all(&mut self) -> Vec<Subscription> {
        self.feeds.drain(..).map(|feed| feed.subscription).collect()
    }

    /// Credit may cross the refusal of its subscription, so an unknown one is no error.
    pub fn grant(&mut self, id: u32, credit: Credit) {
        if let Some(index) = self.position(id) {
            self.feeds[index].valve.grant(credit);
            self.top_up(index);
        }
    }

    /// Deliveries and their subscription, or `None` if the engine has ended that. It can be cancelled.
    pub async fn next(&mut self) -> (u32, Option<(Vec<Delivery>, Charge)>) {
        let (index, deliveries) = poll_fn(|context| {
            for index in (self.turn.min(self.len())..self.len()).chain(0..self.turn.min(self.len())) {
                if let Poll::Ready(deliveries) = self.feeds[index].subscription.poll_next_unpin(context) {
                    return Poll::Ready((index, deliveries));
                }
            }
            Poll::Pending
        })
        .await;
        let Some(deliveries) = deliveries else { return (self.feeds[index].id, None) };
        self.turn = index + 1;
        self.feeds[index].valve.spend(Credit::cost_of(&deliveries));
        self.top_up(index);
        (self.feeds[index].id, Some((deliveries, self.feeds[index].subscription.take_charge())))
    }

    fn position(&self, id: u32) -> Option<usize> {
        self.feeds.iter().position(|feed| feed.id == id)
    }

    fn top_up(&mut self, index: usize) {
        let (sharers, feed) = (self.len(), &mut self.feeds[index]);
        if let Some(credit) = feed.valve.pass(sharers) {
            feed.subscription.grant(credit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boundless_credit_is_passed_on_a_window_at_a_time() {
        let mut valve = Valve::default();
        valve.grant(Credit { messages: u32::MAX, bytes: u64::MAX });
        assert_eq!(valve.pass(2), Some(Credit { messages: 2048, bytes: 4 << 20 }));
        assert_eq!(valve.pass(2), None);
        let large = Credit { messages: 1, bytes: 64 << 20 };
        valve.spend(large);
        assert_eq!(valve.pass(2), Some(large));
    }

    #[test]
    fn no_more_is_passed_on_than_was_granted() {
        let (mut valve, credit) = (Valve::default(), Credit { messages: 3, bytes: 10 });
        valve.grant(credit);
        assert_eq!(valve.pass(1), Some(credit));
        valve.spend(Credit { messages: 1, bytes: 500 });
        assert_eq!(valve.pass(1), None);
    }
}
