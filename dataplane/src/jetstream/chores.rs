//! What has to happen unprompted. Every replica asks for it, and only the first entry has an effect.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use super::{
    Replica,
    entry::{Op, Position, SessionId},
};
use crate::{
    engine::{
        EFFORT, after,
        desk::{HOLD_FOR_MISSING_ROUTE, LEASE_ENDED},
    },
    store::{LaneId, Millis},
};

/// A replica writes at least this often, which keeps its session open and shows that the store is up.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// A session that is silent for this long, while others write, is ended.
const SILENCE: Duration = Duration::from_secs(5);
/// After a gap this long in its own writing, a replica cannot tell who else was able to write.
const STALL: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub(super) struct Chores {
    last_commit: Option<Instant>,
    last_round: Option<Instant>,
    /// The last entry of each other session, and since when this replica has known of it.
    heard: HashMap<SessionId, (Position, Instant)>,
    /// Since when each lane with a backlog has had no Route.
    missing: HashMap<LaneId, Millis>,
}

impl Chores {
    pub fn committed(&mut self) {
        if self.last_commit.replace(Instant::now()).is_none_or(|before| before.elapsed() > STALL) {
            self.heard.clear();
        }
    }
}

impl Replica {
    /// Returns when the next chore is due.
    pub(super) fn do_chores(&mut self) -> Millis {
        let since = |then: Option<Instant>| then.map_or(Duration::MAX, |then| then.elapsed());
        self.turn.is_urgent |= since(self.chores.last_commit) >= HEARTBEAT;
        if since(self.chores.last_round) >= HEARTBEAT / 2 {
            self.chores.last_round = Some(Instant::now());
            self.look_round();
        }
        let (ledger, now) = (&self.follower.ledger, self.desk.now);
        let letter_ttl = self.desk.config.settings.dead_letter_ttl;
        let expiry = ledger.index.expiring.first().map(|(expires, _)| *expires);
        let deadline = ledger.index.deadlines.first().map(|(deadline, _)| *deadline);
        let old_letter = ledger.books.letters.values().next().map(|letter| after(letter.ended, letter_ttl));
        let is_due = |time: Option<Millis>| time.is_some_and(|time| time <= now);
        let timed_out =
            ledger.index.deadlines.iter().take_while(|(deadline, _)| *deadline <= now).take(EFFORT as usize);
        let mut ops: Vec<_> =
            timed_out.filter_map(|(_, receipt)| self.fail(*receipt, LEASE_ENDED, None)).collect();
        ops.extend(is_due(expiry).then_some(Op::Expire));
        ops.extend(is_due(old_letter).then(|| Op::ForgetLetters { ended_by: now - after(0, letter_ttl) }));
        let is_short = || !self.room().is_ample(ledger.space(self.settings.spec.size.0).reserve() / 4);
        ops.extend((!ledger.index.sheddable.is_empty() && is_short()).then_some(Op::Shed));
        let orphans = self.chores.missing.iter().filter(|(id, since)| {
            now >= *since + HOLD_FOR_MISSING_ROUTE
                && ledger.index.lanes.get(id).is_some_and(|lane| lane.depth > lane.leased)
        });
        let orphans = orphans
            .filter(|(id, _)| ledger.books.lanes.get(id).is_some_and(|key| self.target(key).is_none()));
        ops.extend(orphans.map(|(id, _)| Op::Orphan(*id)));
        ops.into_iter().for_each(|op| self.turn.push_urgent(op));
        [expiry, deadline, old_letter].into_iter().flatten().fold(after(now, HEARTBEAT / 2), Millis::min)
    }

    fn look_round(&mut self) {
        self.end_silent_sessions();
        let (ledger, now) = (&self.follower.ledger, self.desk.now);
        let receivers: BTreeMap<_, _> =
            self.consumers.groups().map(|(selector, count, _)| (selector.clone(), count)).collect();
        if ledger.books.sessions.get(&self.session).is_some_and(|session| session.receivers != receivers) {
            self.turn.ops.push(Op::Receivers(receivers.into_iter().collect()));
        }
        let backlogged = ledger.index.backlogged.iter().map(|(_, id)| *id);
        let missing =
            backlogged.filter(|id| ledger.books.lanes.get(id).is_some_and(|key| self.target(key).is_none()));
        self.chores.missing =
            missing.map(|id| (id, self.chores.missing.get(&id).copied().unwrap_or(now))).collect();
        self.routes.retain(|name, _| self.desk.config.route(name).is_some());
        self.desk.windows.forget_idle(now);
        self.desk.windows.forget_changes();
        self.desk.metrics.replicas.set(ledger.open_sessions().count() as i64);
        let strays = std::mem::take(&mut self.follower.strays);
        if strays > 0 {
            self.desk.metrics.store_damage.inc_by(strays);
            tracing::error!(count = strays, "skipped messages of the stream that this switch did not write");
        }
    }

    fn end_silent_sessions(&mut self) {
        let is_writing = self.chores.last_commit.is_some_and(|last| last.elapsed() <= STALL);
        let mut before = std::mem::take(&mut self.chores.heard);
        for (id, session) in
            self.follower.ledger.open_sessions().filter(|(id, _)| *id != self.session && is_writing)
        {
            let unchanged = before.remove(&id).filter(|(position, _)| *position == session.last_heard);
            let (last_heard, since) = unchanged.unwrap_or((session.last_heard, Instant::now()));
            self.chores.heard.insert(id, (last_heard, since));
            if since.elapsed() >= SILENCE {
                tracing::warn!("another replica has gone silent; giving back what it had leased");
                self.turn.push_urgent(Op::Close { session: id, last_heard });
            }
        }
    }
}
