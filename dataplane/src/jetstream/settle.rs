//! The ends and second chances that need the config: failed attempts and replays.

use std::{ops::Range, time::Duration};

use tokio::sync::oneshot;
use turnout_wire::{Code, Fault, Settlement, Text};

use super::{
    Replica, Result,
    entry::{End, Op},
    journal::Fetched,
    turn::Waiter,
};
use crate::{
    engine::{
        Replayed,
        desk::{self, Outlet, clipped},
    },
    store::Letter,
};

impl Replica {
    pub(super) async fn settle(
        &mut self,
        owner: Text,
        receipts: Vec<Range<u64>>,
        settlement: Settlement,
    ) -> Result<Vec<Op>> {
        let end = match settlement {
            Settlement::Delivered => End::Delivered,
            Settlement::Released => End::Released,
            Settlement::Rejected { detail } => {
                End::Dead { fault: Fault::new(Code::DestinationRefused, clipped(&detail)), attempted: true }
            }
            Settlement::Failed { detail, after } => {
                // Another replica may have given out a lease that this one has not yet read of.
                if receipts.iter().any(|range| range.end > self.follower.ledger.books.next_receipt) {
                    self.commit().await?;
                }
                let live = self.follower.ledger.live_receipts(Some(&owner), &receipts);
                return Ok(live
                    .into_iter()
                    .filter_map(|receipt| self.fail(receipt, clipped(&detail), Some(after)))
                    .collect());
            }
        };
        Ok(vec![Op::Settle { owner: Some(owner), receipts, end }])
    }

    pub(super) fn fail(&self, receipt: u64, detail: &str, at_least: Option<Duration>) -> Option<Op> {
        let (_, open, lane) = self.follower.ledger.leased(receipt)?;
        let failed_attempts = open.failed_attempts.saturating_add(1);
        let end =
            match self.desk.next_attempt(self.target(lane).as_deref(), failed_attempts, detail, at_least) {
                Ok(due) => End::Retry { due, detail: detail.to_owned() },
                Err(fault) => End::Dead { fault, attempted: true },
            };
        Some(Op::Settle { owner: None, receipts: std::iter::once(receipt..receipt + 1).collect(), end })
    }

    pub(super) async fn replay(&mut self, ids: Vec<u64>, done: oneshot::Sender<Replayed>) -> Result<()> {
        self.commit().await?;
        let ledger = &self.follower.ledger;
        let letters: Vec<_> = ids.iter().filter_map(|id| ledger.books.letters.get(id)).collect();
        let extents: Vec<_> =
            letters.iter().flat_map(|letter| ledger.extents_of(letter.seq)).copied().collect();
        let fetched = self.follower.journal.fetch(&extents).await?;
        let (mut ops, mut replayed) = (Vec::new(), Replayed::default());
        for letter in letters {
            match self.second_chance(letter, &fetched) {
                Ok(op) => ops.push(op),
                Err(fault) => replayed.kept.push((letter.id, fault)),
            }
        }
        self.turn.wait_for(ops, Waiter::Replay(replayed, done));
        Ok(())
    }

    fn second_chance(&self, letter: &Letter, fetched: &Fetched) -> std::result::Result<Op, Fault> {
        let lane = self.follower.ledger.books.lanes.get(&letter.lane).ok_or_else(desk::damaged)?;
        let target = self.target(lane).ok_or_else(|| desk::route_missing(lane))?;
        let (source, message) = self.read(letter.seq, fetched).map_err(|_| desk::damaged())?;
        let capabilities = self.consumers.capabilities(&lane.destination);
        let outlet = Outlet { target: &target, state: self.destination_state(lane), capabilities };
        let verdict = self.desk.route_again(&outlet, &source, &message);
        Ok(Op::Replay { letter: letter.id, quota: self.desk.quota(&target), verdict })
    }
}
