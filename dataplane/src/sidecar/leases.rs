//! The deliveries that the application holds.
//!
//! The switch's receipts are good on one connection only, so the application gets receipts of the
//! sidecar's own, and each remembers its connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};
use turnout_client::{Batch, Settler};
use turnout_wire::{Delivery, Settlement};

use crate::engine::ConsumerId;

const CONFIRM_AFTER: Duration = Duration::from_secs(1);

/// Deliveries that came together.
struct Loan {
    consumer: ConsumerId,
    ends: Instant,
    settler: Settler,
    /// The switch's receipts, until they are settled.
    receipts: Vec<Option<u64>>,
    open: usize,
}

#[derive(Default)]
struct Ledger {
    /// By our first receipt.
    loans: BTreeMap<u64, Loan>,
    by_end: BTreeSet<(Instant, u64)>,
    by_consumer: BTreeSet<(ConsumerId, u64)>,
    next_receipt: u64,
    /// Where settlements went that no confirmation has covered yet.
    unconfirmed: Vec<Settler>,
}

impl Ledger {
    fn remove(&mut self, first: u64) -> Option<Loan> {
        let loan = self.loans.remove(&first)?;
        self.by_end.remove(&(loan.ends, first));
        self.by_consumer.remove(&(loan.consumer, first));
        Some(loan)
    }

    /// Ends the leases among `receipts`. Returns the switch's receipts for them, by connection.
    fn take(&mut self, receipts: &[Range<u64>]) -> Vec<(Settler, Vec<u64>)> {
        let (mut taken, mut emptied) = (Vec::<(Settler, Vec<u64>)>::new(), Vec::new());
        for range in receipts.iter().filter(|range| !range.is_empty()) {
            let from = self.loans.range(..=range.start).next_back().map_or(range.start, |(first, _)| *first);
            for (first, loan) in self.loans.range_mut(from..range.end) {
                let [start, end] = [range.start, range.end]
                    .map(|at| at.saturating_sub(*first).min(loan.receipts.len() as u64) as usize);
                let far: Vec<_> = loan.receipts[start..end].iter_mut().filter_map(Option::take).collect();
                loan.open -= far.len();
                emptied.extend((loan.open == 0).then_some(*first));
                match taken.iter_mut().find(|(settler, _)| *settler == loan.settler) {
                    Some((_, earlier)) => earlier.extend(far),
                    None => taken.push((loan.settler.clone(), far)),
                }
            }
        }
        emptied.into_iter().for_each(|first| drop(self.remove(first)));
        taken
    }
}

#[derive(Clone)]
pub struct Leases(Arc<(Mutex<Ledger>, Notify)>);

impl Leases {
    pub fn start() -> Self {
        // Random, so that a receipt from before a restart settles nothing.
        let ledger = Ledger { next_receipt: rand::random::<u64>() >> 2, ..Ledger::default() };
        let leases = Self(Arc::new((Mutex::new(ledger), Notify::new())));
        tokio::spawn(leases.clone().forget_ended());
        leases
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The deliveries, with our receipts.
    pub fn lend(&self, consumer: ConsumerId, lease: Duration, batch: Batch) -> Vec<Delivery> {
        let (Batch { mut deliveries, settler }, mut ledger) = (batch, self.ledger());
        let (first, ends, open) = (ledger.next_receipt, Instant::now() + lease, deliveries.len());
        let swap =
            |(delivery, ours): (&mut Delivery, u64)| Some(std::mem::replace(&mut delivery.receipt, ours));
        let receipts = deliveries.iter_mut().zip(first..).map(swap).collect();
        if ledger.by_end.first().is_none_or(|(earliest, _)| ends < *earliest) {
            self.0.1.notify_one();
        }
        ledger.next_receipt += open as u64;
        ledger.loans.insert(first, Loan { consumer, ends, settler, receipts, open });
        ledger.by_end.insert((ends, first));
        ledger.by_consumer.insert((consumer, first));
        deliveries
    }

    /// `done` hears how many the switch has confirmed. The rest were stale, or their connection broke, and
    /// they will come again.
    pub fn settle(
        &self,
        receipts: &[Range<u64>],
        settlement: &Settlement,
        done: Option<oneshot::Sender<u64>>,
    ) {
        let (mut ledger, mut sent) = (self.ledger(), Vec::new());
        for (settler, receipts) in ledger.take(receipts) {
            sent.push((settler.clone(), receipts.len() as u64));
            settler.settle(receipts, settlement.clone());
        }
        let Some(done) = done else {
            for (settler, _) in sent {
                if !ledger.unconfirmed.contains(&settler) {
                    ledger.unconfirmed.push(settler);
                    tokio::spawn(self.clone().confirm_soon());
                }
            }
            return;
        };
        sent.extend(ledger.unconfirmed.iter().map(|settler| (settler.clone(), 0)));
        tokio::spawn(async move {
            let confirm =
                async |(settler, count): (Settler, u64)| settler.confirm().await.map_or(0, |()| count);
            done.send(join_all(sent.into_iter().map(confirm)).await.into_iter().sum()).ok();
        });
    }

    /// A `Settler` keeps its connection open, which after a rotation would keep the old key in use.
    async fn confirm_soon(self) {
        tokio::time::sleep(CONFIRM_AFTER).await;
        let settler = self.ledger().unconfirmed.pop();
        if let Some(settler) = settler {
            settler.confirm().await.ok();
        }
    }

    /// Gives back all that a consumer holds.
    pub fn release(&self, consumer: ConsumerId) {
        let mut ledger = self.ledger();
        let held: Vec<_> = ledger.by_consumer.range((consumer, 0)..=(consumer, u64::MAX)).copied().collect();
        for loan in held.into_iter().filter_map(|(_, first)| ledger.remove(first)) {
            loan.settler.settle(loan.receipts.into_iter().flatten(), Settlement::Released);
        }
    }

    /// The switch takes these back by itself.
    async fn forget_ended(self) {
        loop {
            let earliest = self.ledger().by_end.first().copied();
            match earliest {
                Some((ends, first)) if timeout_at(ends, self.0.1.notified()).await.is_err() => {
                    self.ledger().remove(first);
                }
                Some(_) => {}
                None => self.0.1.notified().await,
            }
        }
    }
}
