//! The part of the door that depends on what other replicas have done: resends, duplicates and quotas.

use turnout_wire::Outcome;

use super::{Applied, Ledger, News, Open, Stored, books::Attached};
use crate::{
    engine::{
        dedup::Seen,
        desk::{Tally, Verdict, accepted, refusal_behind, refusal_of},
        history::About,
        producers::answer_again,
    },
    jetstream::entry::{Batch, Extent, Item, Passed, Resend, length_of, locate},
    store::{LaneId, Seq},
};

impl Ledger {
    /// The first batch from this one on that its producer was answered, with the answer.
    pub fn answer_from(&self, Resend { producer, batch, .. }: &Resend) -> Option<(u64, &[u8])> {
        let mut later = self.books.answers.range((producer.clone(), *batch)..=(producer.clone(), u64::MAX));
        later.next().map(|((_, batch), (_, answer))| (*batch, answer.as_slice()))
    }

    pub(super) fn publish_once(&mut self, mut batch: Batch, cargo: &[Extent]) -> Applied {
        let (resend, items) = (batch.resend.take(), std::mem::take(&mut batch.items));
        if let Some(resend) = &resend
            && let Some((answered, answer)) = self.answer_from(resend)
        {
            return Applied::Repeated(answer_again(
                (answered == resend.batch).then(|| answer.to_vec().into()),
                items.len(),
            ));
        }
        let lanes: Vec<_> = batch.ways.iter().map(|(key, _)| self.open_lane(key)).collect();
        let mut results: Vec<(Outcome, _)> = Vec::with_capacity(items.len());
        for item in items {
            results.push(
                match refusal_behind(results.last().map(|(outcome, _)| outcome), batch.is_for_mailbox) {
                    Some(fault) => (Outcome::Refused(fault), Vec::new()),
                    None => self.admit(&batch, &lanes, item, cargo),
                },
            );
        }
        if let Some(Resend { producer, batch, oldest_unanswered }) = resend {
            let mut answer = Vec::new();
            Outcome::encode_all(
                &Vec::from_iter(results.iter().map(|(outcome, _)| outcome.clone())),
                &mut answer,
            );
            let heard = (producer.clone(), 0)..(producer.clone(), oldest_unanswered.min(batch));
            self.books.answers.extract_if(heard, |_, _| true).for_each(drop);
            self.books.answers.insert((producer, batch), (self.now, answer));
        }
        Applied::Published(results)
    }

    fn admit(
        &mut self,
        batch: &Batch,
        lanes: &[LaneId],
        item: Item,
        cargo: &[Extent],
    ) -> (Outcome, Vec<Verdict>) {
        if let Some(seen) = self.dedup.earlier(item.key, item.echo, self.now) {
            return (
                Outcome::Duplicate { id: item.id.unwrap_or(self.stamp.id(seen.seq, seen.received)) },
                Vec::new(),
            );
        }
        let mut passed = match item.screened {
            Ok(passed) => passed,
            Err(fault) => return (Outcome::Refused(fault), Vec::new()),
        };
        let (mut tally, mut route) = (Tally::default(), None);
        let routed = batch.ways.iter().zip(lanes).zip(std::mem::take(&mut passed.verdicts));
        let within_quotas = routed.map(|(((key, quota), lane), verdict)| {
            if route.replace(&key.route) != Some(&key.route) {
                tally.next_route();
            }
            tally.within(*quota, key, self.depths(key, *lane), verdict)
        });
        let verdicts: Vec<_> = within_quotas.collect();
        if let Some(fault) = refusal_of(&verdicts, &batch.source, batch.can_be_told, item.key.is_some()) {
            return (Outcome::Refused(fault), Vec::new());
        }
        let (seq, now) = (self.books.next_seq, self.now);
        self.books.next_seq += 1;
        let about =
            About { kind: &passed.kind, size: passed.size, created_at: passed.created_at, id: item.id };
        self.history.arrived(seq, now, &batch.source, about);
        let stored = Stored {
            id: item.id,
            source: batch.source.clone(),
            kind: passed.kind.clone(),
            size: passed.size,
            received: now,
            record: locate(cargo, &passed.record),
            attachments: self.attach(&passed, cargo),
            holders: 1,
        };
        self.store(seq, stored, lanes, &verdicts);
        if let Some((scope, key)) = item.key {
            self.remember(scope, Seen { key, seq, received: now, expires: batch.keys_expire });
        }
        let ways = batch.ways.iter().map(|(key, _)| (&key.route, &key.destination));
        (accepted(item.id.unwrap_or(self.stamp.id(seq, now)), ways, &verdicts), verdicts)
    }

    /// Of equal attachments the first copy is used, and the others are left for the cleaner.
    fn attach(&mut self, passed: &Passed, cargo: &[Extent]) -> Vec<[u8; 32]> {
        for (hash, range) in &passed.attachments {
            let attached = self.books.attachments.entry(*hash).or_insert_with(|| {
                let data = locate(cargo, range);
                self.index.attachment_bytes += length_of(&data);
                Attached { data, holders: 0 }
            });
            attached.holders += 1;
        }
        passed.attachments.iter().map(|(hash, _)| *hash).collect()
    }

    fn store(&mut self, seq: Seq, mut message: Stored, lanes: &[LaneId], verdicts: &[Verdict]) {
        let is_kept = |verdict: &&Verdict| matches!(verdict, Verdict::Queue { .. } | Verdict::Dead { .. });
        message.holders += verdicts.iter().filter(is_kept).count() as u32;
        self.index.record_bytes += length_of(&message.record);
        let size = message.size;
        self.books.messages.insert(seq, message);
        for (&lane, verdict) in lanes.iter().zip(verdicts) {
            match verdict {
                Verdict::Queue { priority, expires } => {
                    self.insert_open((seq, lane), Open::new(*priority, size, self.now, *expires));
                    self.news.extend(self.books.lanes.get(&lane).cloned().map(News::Queued));
                }
                Verdict::Dead { priority, fault } => {
                    self.write_letter((seq, lane), *priority, 0, fault.clone())
                }
                Verdict::Skip | Verdict::NoRoom => {}
            }
        }
        self.let_go(seq);
    }
}
