//! Keeping the stream short. The replica whose `Trim` comes first does the round: it writes a checkpoint,
//! cuts off all that lies below the floor, and copies forward old content that holds the floor down.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::{task::block_in_place, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use turnout_wire::Bytes;

use super::{
    Replica, Result,
    entry::{Content, Header, Op, Position, length_of},
    follower::checkpoint,
    journal::Journal,
    turn::Waiter,
};

const BYTES_MOVED_PER_TURN: u64 = 4 << 20;
/// A round that freed nothing is not tried again at once.
const BETWEEN_EXTRA_ROUNDS: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Cleaner {
    cutting: Option<AbortOnDropHandle<()>>,
    /// Oldest first, each with where it lay.
    to_move: VecDeque<(Position, Content)>,
    /// The last round of any replica, and when this one learnt of it.
    last_round: Option<(Position, Instant)>,
    /// Content was moved, and only another round makes use of that.
    has_moved: bool,
}

impl Replica {
    pub(super) async fn clean(&mut self) -> Result<()> {
        if !self.cleaner.to_move.is_empty() {
            return self.move_some().await;
        }
        let outlook = self.follower.ledger.outlook(self.settings.spec.size.0);
        let known = self.cleaner.last_round.filter(|(at, _)| *at == outlook.last_round);
        let (_, since) =
            *self.cleaner.last_round.insert(known.unwrap_or((outlook.last_round, Instant::now())));
        let is_wanted = outlook.is_due
            || outlook.sprawls && (self.cleaner.has_moved || since.elapsed() >= BETWEEN_EXTRA_ROUNDS);
        if is_wanted && self.cleaner.cutting.as_ref().is_none_or(|cutting| cutting.is_finished()) {
            self.cleaner.has_moved = false;
            self.turn.wait_for([Op::Trim { after: outlook.last_round }], Waiter::Trim);
        }
        Ok(())
    }

    pub(super) fn begin_round(&mut self) {
        let (ledger, journal) = (&self.follower.ledger, self.follower.journal.clone());
        let cut = cut(
            journal,
            ledger.checkpoint_header(),
            block_in_place(|| ledger.save()).into(),
            ledger.books.floor,
        );
        self.cleaner.cutting = Some(AbortOnDropHandle::new(tokio::spawn(async {
            if let Err(error) = cut.await {
                tracing::warn!(%error, "cannot shorten the stream; the next round will");
            }
        })));
        let outlook = ledger.outlook(self.settings.spec.size.0);
        if outlook.sprawls {
            let recent = ledger.books.rounds.iter().rev().nth(1).map_or(0, |(at, _)| *at);
            let mut old: Vec<_> = ledger.contents().filter(|(at, ..)| *at < recent).collect();
            old.sort_unstable();
            let mut left = (2 * outlook.round_bytes).min(outlook.room_to_move).max(BYTES_MOVED_PER_TURN);
            let chosen = old.into_iter().map_while(|(at, content, length)| {
                let before = left;
                left = left.saturating_sub(length.max(super::ledger::BOOKKEEPING_BYTES));
                (before > 0).then_some((at, content))
            });
            self.cleaner.to_move = chosen.collect();
        }
    }

    async fn move_some(&mut self) -> Result<()> {
        let (ledger, mut chosen, mut bytes) = (&self.follower.ledger, Vec::new(), 0);
        let mut last_read = None;
        while bytes < BYTES_MOVED_PER_TURN
            && let Some((at, content)) = self.cleaner.to_move.pop_front()
        {
            let Some(extents) =
                ledger.place_of(content).filter(|extents| extents.iter().any(|extent| extent.at == at))
            else {
                continue;
            };
            // A small message may take reading a whole part.
            bytes += length_of(extents)
                + if last_read.replace(at) == Some(at) { 0 } else { BYTES_MOVED_PER_TURN / 64 };
            chosen.push((content, extents));
        }
        let extents: Vec<_> = chosen.iter().flat_map(|(_, extents)| *extents).copied().collect();
        let fetched = self.follower.journal.fetch(&extents).await?;
        for (content, extents) in chosen {
            let Ok(copy) = fetched.join(extents) else { continue };
            let range = self.turn.load(|cargo| cargo.extend_from_slice(&copy));
            self.turn.push_urgent(Op::Move(content, range));
            self.cleaner.has_moved = true;
        }
        Ok(())
    }
}

/// A slower replica must not put an older checkpoint after a newer one, whose cut took the entries between.
async fn cut(journal: Arc<Journal>, header: Header, books: Bytes, floor: Position) -> Result<()> {
    let latest = checkpoint(&journal).await?.map(|(at, opened)| (at, opened.header));
    let is_newer = latest.is_none_or(|(_, old)| old.store == header.store && old.seen < header.seen);
    let latest = latest.map_or(0, |(at, _)| at);
    // To NATS, a purge up to 0 or 1 is a purge of everything.
    if is_newer && journal.write_checkpoint(header, books, latest).await? && floor > 1 {
        journal.purge_below(floor).await?;
    }
    Ok(())
}
