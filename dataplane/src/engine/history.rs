//! What lately happened to messages that have left no row: a bounded memory for traces and listings.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use turnout_model::Changes;
use turnout_wire::{Address, Message, Priority, Text, Uuid};

use crate::store::{LaneKey, Millis, Seq};

const REMEMBERED: usize = 32_768;
const MAX_KIND_BYTES: usize = 128;

/// Consecutive messages that a trace would describe alike.
pub struct Arrival {
    pub seqs: Range<Seq>,
    pub received: Millis,
    pub source: Address,
    pub kind: Text,
    pub size: u64,
    pub created_at: Option<i64>,
    /// If it came with one.
    pub id: Option<Uuid>,
}

/// What is remembered of a message itself.
#[derive(Clone, Copy)]
pub struct About<'a> {
    pub kind: &'a str,
    pub size: u64,
    pub created_at: Option<i64>,
    pub id: Option<Uuid>,
}

impl<'a> About<'a> {
    pub fn of(message: &'a Message) -> Self {
        let kind = &message.kind[..message.kind.floor_char_boundary(MAX_KIND_BYTES)];
        Self { kind, size: message.size() as u64, created_at: message.created_at, id: message.id }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Note {
    Delivered { priority: Priority, attempts: u32, expires: Millis, at: Millis },
    Altered(Changes),
}

pub struct Noted {
    pub lane: Arc<LaneKey>,
    pub seqs: Range<Seq>,
    pub note: Note,
}

#[derive(Default)]
pub struct History {
    arrivals: VecDeque<Arrival>,
    notes: VecDeque<Noted>,
    forgotten_notes: u64,
}

impl History {
    #[inline]
    pub fn arrived(&mut self, seq: Seq, received: Millis, source: &Address, about: About) {
        let About { kind, size, created_at, id } = about;
        if let Some(last) = self.arrivals.back_mut()
            && (last.seqs.end, last.received, last.size, last.created_at, last.id)
                == (seq, received, size, created_at, id)
            && (&last.source, &*last.kind) == (source, kind)
        {
            last.seqs.end += 1;
            return;
        }
        let kind = Text::from(kind);
        if self.arrivals.len() == REMEMBERED {
            self.arrivals.pop_front();
        }
        self.arrivals.push_back(Arrival {
            seqs: seq..seq + 1,
            received,
            source: source.clone(),
            kind,
            size,
            created_at,
            id,
        });
    }

    pub fn arrival(&self, seq: Seq) -> Option<&Arrival> {
        let index = self.arrivals.partition_point(|arrival| arrival.seqs.end <= seq);
        self.arrivals.get(index).filter(|arrival| arrival.seqs.contains(&seq))
    }

    pub fn note(&mut self, lane: &Arc<LaneKey>, seqs: Range<Seq>, note: Note) {
        if let Some(last) = self.notes.back_mut()
            && (last.seqs.end, last.note) == (seqs.start, note)
            && Arc::ptr_eq(&last.lane, lane)
        {
            last.seqs.end = seqs.end;
            return;
        }
        if self.notes.len() == REMEMBERED {
            self.notes.pop_front();
            self.forgotten_notes += 1;
        }
        self.notes.push_back(Noted { lane: lane.clone(), seqs, note });
    }

    /// Newest first, each with a number that stays the same as older ones are forgotten.
    pub fn notes_up_to(&self, number: u64) -> impl Iterator<Item = (u64, &Noted)> {
        let count =
            number.saturating_add(1).saturating_sub(self.forgotten_notes).min(self.notes.len() as u64);
        self.notes
            .range(..count as usize)
            .enumerate()
            .rev()
            .map(|(index, noted)| (self.forgotten_notes + index as u64, noted))
    }
}
