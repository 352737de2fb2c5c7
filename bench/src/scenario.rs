//! What is measured. A new row of the comparison is a new entry in [`Scenario::all`].

use turnout_workload::Work;

use crate::systems::System;

pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    pub work: Work,
    pub systems: Vec<System>,
}

impl Scenario {
    fn all() -> Vec<Self> {
        use System::{JetStream, RedisAlways, RedisEverysec, Turnout, TurnoutTls};
        let stream = |name, title, size, count, window| Self {
            name,
            title,
            work: Work { size, count, window },
            systems: vec![Turnout, TurnoutTls, JetStream, RedisEverysec, RedisAlways],
        };
        vec![
            stream("128b", "128 B messages", 128, 1_000_000, 2000),
            stream("1kib", "1 KiB messages", 1 << 10, 400_000, 2000),
            stream("64kib", "64 KiB messages", 64 << 10, 10_000, 64),
            stream("single", "One 128 B message at a time", 128, 5000, 1),
        ]
    }

    pub fn names() -> Vec<&'static str> {
        Self::all().iter().map(|scenario| scenario.name).collect()
    }

    /// An empty list selects everything.
    pub fn select(names: &[String], systems: &[System], scale: f64) -> Vec<Self> {
        let mut scenarios = Self::all();
        scenarios.retain_mut(|scenario| {
            scenario.work.count = (f64::from(scenario.work.count) * scale).ceil() as u32;
            scenario.systems.retain(|system| systems.is_empty() || systems.contains(system));
            !scenario.systems.is_empty()
                && (names.is_empty() || names.iter().any(|name| name == scenario.name))
        });
        scenarios
    }
}
