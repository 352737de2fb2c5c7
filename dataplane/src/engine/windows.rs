//! Sliding windows for sender limits and transport budgets. They outlive reloads and restarts.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use crate::store::{Millis, Result, Store};

pub const MINUTE: Millis = 60_000;
pub const HOUR: Millis = 60 * MINUTE;
const PREFIX: &str = "engine/window/";
/// Past this many, new senders share one window, so inventing names gains nothing.
const MAX_WINDOWS: usize = 100_000;
/// Uses are counted in this many buckets, each of which ends when its latest use does.
const BUCKETS: Millis = 60;

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Window {
    length: Millis,
    /// When each bucket was last used, and its amount.
    uses: VecDeque<(Millis, u64)>,
}

impl Window {
    fn live(&self, now: Millis) -> impl Iterator<Item = &(Millis, u64)> {
        self.uses.iter().filter(move |(at, _)| at + self.length > now)
    }

    fn rewind(&mut self, now: Millis) {
        self.uses.iter_mut().for_each(|(at, _)| *at = now.min(*at));
    }
}

#[derive(Default)]
pub struct Windows {
    by_name: HashMap<String, Window>,
    unsaved: HashSet<String>,
}

impl Windows {
    pub fn load(store: &Store, now: Millis) -> Result<Self> {
        let rows = store.state_under(PREFIX)?.into_iter();
        let by_name = rows.filter_map(|(key, value)| {
            Some((key.strip_prefix(PREFIX)?.to_owned(), serde_json::from_slice(&value).ok()?))
        });
        let mut windows = Self { by_name: by_name.collect(), unsaved: HashSet::default() };
        windows.rewind(now);
        Ok(windows)
    }

    pub fn has_room_for(&self, name: &str) -> bool {
        self.by_name.len() < MAX_WINDOWS || self.by_name.contains_key(name)
    }

    pub fn used(&self, name: &str, now: Millis) -> u64 {
        self.by_name.get(name).map_or(0, |window| window.live(now).map(|(_, amount)| amount).sum())
    }

    /// When the oldest use leaves the window.
    pub fn next_release(&self, name: &str, now: Millis) -> Option<Millis> {
        let window = self.by_name.get(name)?;
        window.live(now).next().map(|(at, _)| at + window.length)
    }

    pub fn spend(&mut self, name: &str, length: Millis, amount: u64, now: Millis) {
        let window =
            self.by_name.entry(name.to_owned()).or_insert_with(|| Window { length, ..Window::default() });
        window.uses.retain(|(at, _)| at + length > now);
        let bucket = |at: Millis| at / (length / BUCKETS);
        match window.uses.back_mut() {
            Some(last) if bucket(last.0) == bucket(now) => *last = (now, last.1 + amount),
            _ => window.uses.push_back((now, amount)),
        }
        self.unsaved.insert(name.to_owned());
    }

    /// Takes back a recent `spend`.
    pub fn refund(&mut self, name: &str, amount: u64) {
        if let Some(last) = self.by_name.get_mut(name).and_then(|window| window.uses.back_mut()) {
            last.1 = last.1.saturating_sub(amount);
        }
    }

    /// For a store that does not keep the windows.
    pub fn forget_changes(&mut self) {
        self.unsaved.clear();
    }

    pub fn rewind(&mut self, now: Millis) {
        self.by_name.values_mut().for_each(|window| window.rewind(now));
    }

    pub fn forget_idle(&mut self, now: Millis) {
        let idle = self.by_name.extract_if(|_, window| window.live(now).next().is_none());
        self.unsaved.extend(idle.map(|(name, _)| name));
    }

    pub fn changed(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub fn save(&mut self, store: &Store) -> Result<()> {
        self.unsaved.drain().try_for_each(|name| {
            let value = self.by_name.get(&name).and_then(|window| serde_json::to_vec(window).ok());
            store.set_state(&format!("{PREFIX}{name}"), value.as_deref())
        })
    }
}
