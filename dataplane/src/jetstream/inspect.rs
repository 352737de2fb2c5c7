//! Answering questions from the ledger.

use std::{convert::Infallible, ops::Bound};

use turnout_wire::Message;

use super::{Replica, Result, ledger::Open};
use crate::{
    engine::{
        Admin, Cursor, Entry, Filter, LaneReport, Page, RouteCounts, Snapshot, State, Trace, Watcher, desk,
        listing::{Found, PAGE_LETTERS, Scan, Wanted, entry, page_of_letters},
    },
    store::{LaneId, LaneKey, Letter, Seq, Summary},
};

impl Replica {
    pub(super) async fn answer_question(&self, question: Admin) -> Result<()> {
        let letters = &self.follower.ledger.books.letters;
        match question {
            Admin::Snapshot(done) => drop(done.send(self.snapshot())),
            Admin::Trace(id, done) => drop(done.send(self.trace(&id))),
            Admin::List { filter, from, limit, done } => drop(done.send(self.list(&filter, from, limit))),
            Admin::Letter(id, done) => drop(done.send(self.show_letter(id).await?)),
            Admin::NewestLetter(done) => drop(done.send(letters.keys().next_back().copied().unwrap_or(0))),
            Admin::LettersIn(filter, ids, done) => {
                let oldest = letters.range(ids.start..ids.end.max(ids.start)).take(PAGE_LETTERS);
                let oldest = oldest.filter_map(|(_, letter)| self.found_letter(letter)).collect();
                let Ok(page) =
                    page_of_letters(oldest, &filter, ids, |found| Ok::<_, Infallible>(self.describe(found)));
                let _ = done.send(page);
            }
            Admin::Explain(source, message, done) => {
                let _ = done.send(self.desk.explain(&source, &message, |target| {
                    (
                        self.destination_state(&LaneKey::of(target)),
                        self.consumers.capabilities(&target.destination),
                    )
                }));
            }
            Admin::StateUnder(prefix, done) => drop(done.send(self.values_under(&prefix).collect())),
            Admin::Replay(..) | Admin::Purge(..) | Admin::SetState(..) => {}
        }
        Ok(())
    }

    fn values_under(&self, prefix: &str) -> impl Iterator<Item = (String, Vec<u8>)> {
        let from =
            self.follower.ledger.books.values.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(prefix))
            .map(|(key, value)| (key.clone(), value.bytes.clone()))
    }

    pub(super) fn add_watcher(&mut self, watcher: Watcher) {
        let _ = watcher
            .sink
            .send(self.values_under(&watcher.prefix).map(|(key, value)| (key, Some(value))).collect());
        self.watchers.push(watcher);
    }

    pub(super) fn tell_watchers(&mut self) {
        let ledger = &mut self.follower.ledger;
        let changed = std::mem::take(&mut ledger.changed);
        self.watchers.retain(|watcher| {
            let keys = changed.iter().filter(|key| key.starts_with(&watcher.prefix));
            let changes: Vec<_> = keys
                .map(|key| (key.clone(), ledger.books.values.get(key).map(|value| value.bytes.clone())))
                .collect();
            changes.is_empty() || watcher.sink.send(changes).is_ok()
        });
    }

    fn snapshot(&self) -> Snapshot {
        let ledger = &self.follower.ledger;
        let lanes = ledger.books.lanes.iter().filter_map(|(id, key)| {
            let lane =
                ledger.index.lanes.get(id).filter(|lane| lane.depth > 0 || !lane.letters.is_empty())?;
            Some(LaneReport {
                key: key.clone(),
                pending: lane.depth - lane.leased,
                attempting: lane.leased,
                retrying: lane.failed.len() as u64,
                bytes: lane.bytes - lane.depth * super::ledger::BOOKKEEPING_BYTES,
                oldest: lane.queued.keys().next().copied(),
                letters: lane.letters.clone(),
                receivers: self.receivers(&key.destination),
                held: desk::held(self.target(key).as_deref()),
            })
        });
        let built_in =
            self.routes.keys().chain(ledger.index.route_depths.keys()).filter(|name| name.starts_with('@'));
        let routes = self.desk.config.routes().map(|route| &route.name).chain(built_in).map(|name| {
            let depth = ledger.index.route_depths.get(name).copied().unwrap_or(0);
            (name.clone(), RouteCounts { depth, ..self.routes.get(name).copied().unwrap_or_default() })
        });
        Snapshot {
            now: self.desk.now,
            lanes: lanes.collect(),
            routes: routes.collect(),
            space: ledger.space(self.settings.spec.size.0),
            attachment_bytes: ledger.index.attachment_bytes,
            duplicate_keys: ledger.dedup.len(),
            receivers: self.consumers.len(),
        }
    }

    fn summary(&self, seq: Seq) -> Option<Summary> {
        let ledger = &self.follower.ledger;
        let Some(stored) = ledger.books.messages.get(&seq) else {
            return ledger.history.summary(seq, ledger.stamp);
        };
        let (source, kind) = (stored.source.clone().into(), stored.kind.clone());
        Some(Summary { id: ledger.id_of(seq), source, kind, size: stored.size, received: stored.received })
    }

    fn describe(&self, found: Found) -> Entry {
        let message = self.summary(found.seq);
        found.describe(message, self.follower.ledger.stamp)
    }

    fn found_letter(&self, letter: &Letter) -> Option<Found> {
        Some(Found::letter(self.follower.ledger.books.lanes.get(&letter.lane)?, letter.clone()))
    }

    fn found_open(&self, (&(seq, lane), open): (&(Seq, LaneId), &Open)) -> Option<Found> {
        let state = if open.due().is_some() { State::Pending } else { State::Attempting };
        let plain = entry(self.follower.ledger.books.lanes.get(&lane)?, open.priority, state, open.updated);
        let entry = Entry {
            attempts: open.failed_attempts.saturating_add(plain.attempts),
            detail: open.detail.clone(),
            next_attempt: open.due().map(|due| due.max(open.updated)),
            expires: Some(open.expires),
            ..plain
        };
        Some(Found { place: Cursor(seq, lane), seq, entry })
    }

    fn trace(&self, id: &str) -> Option<Trace> {
        let ledger = &self.follower.ledger;
        let wanted @ Wanted { seq, .. } = Wanted::named(id, ledger.stamp, &ledger.dedup)?;
        let message = self.summary(seq).filter(|found| wanted.is(found, ledger.stamp))?;
        let open =
            ledger.books.open.range((seq, 0)..=(seq, LaneId::MAX)).filter_map(|open| self.found_open(open));
        let letters = ledger.index.letters_by_message.range((seq, 0)..=(seq, u64::MAX));
        let letters = letters.filter_map(|(_, id)| self.found_letter(ledger.books.letters.get(id)?));
        Some(ledger.history.trace(seq, message, open.chain(letters).collect()))
    }

    fn list(&self, filter: &Filter, from: Cursor, limit: usize) -> Page {
        let ledger = &self.follower.ledger;
        let scan = match filter.state {
            Some(State::Pending | State::Attempting) => Scan::of(
                ledger.books.open.range(..(from.0, from.1)).rev().filter_map(|open| self.found_open(open)),
            ),
            Some(State::Delivered) => ledger.history.scan_delivered(from),
            Some(State::DeadLetter | State::Expired) | None => Scan::of(
                ledger
                    .books
                    .letters
                    .range(..from.0)
                    .rev()
                    .filter_map(|(_, letter)| self.found_letter(letter)),
            ),
        };
        let Scan { found, next } = scan.narrowed(filter, from, limit);
        Page { entries: found.into_iter().map(|found| self.describe(found)).collect(), next }
    }

    async fn show_letter(&self, id: u64) -> Result<Option<(Entry, Option<Message>)>> {
        let ledger = &self.follower.ledger;
        let Some(found) = ledger.books.letters.get(&id).and_then(|letter| self.found_letter(letter)) else {
            return Ok(None);
        };
        let extents: Vec<_> = ledger.extents_of(found.seq).copied().collect();
        let message = self.read(found.seq, &self.follower.journal.fetch(&extents).await?);
        Ok(Some((self.describe(found), message.ok().map(|(_, message)| message))))
    }
}
