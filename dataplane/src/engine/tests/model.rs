//! Random histories, checked step by step against a list of deliveries that is too simple to be wrong.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use turnout_wire::{Code, Delivery, Message, Outcome, Priority, Settlement};

use super::rig::*;
use crate::{
    engine::{Command, State},
    store::Millis,
};

const DESTINATIONS: [&str; 2] = ["app:a", "app:b"];
const MAX_ATTEMPTS: u32 = 3;
const BACKOFF: Millis = 10 * SECOND;
/// Longer than the backoff with all its jitter, so that the model knows when each retry is due.
const LEAST_STEP: Millis = 2 * BACKOFF;
const LEASE: Millis = 90 * SECOND;
const ROUTE_TTL: Millis = 30 * MINUTE;
const HOLD: Millis = 10 * MINUTE;

/// Each Route's name, source and destinations. The last is deleted and restored.
const ROUTES: [(&str, &str, &[&str]); 3] =
    [("fan", "app:x", &DESTINATIONS), ("ordered", "app:y", &["app:b"]), ("fickle", "app:x", &["app:a"])];

fn manifests(with_fickle: bool) -> String {
    let routes = ROUTES[..2 + usize::from(with_fickle)].iter().map(|(name, source, destinations)| {
        let more = format!(
            "ordered: {}, ttl: 30m, retry: {{maxAttempts: {MAX_ATTEMPTS}, backoff: [10s]}}",
            *name == "ordered"
        );
        route(name, source, &destinations.join(", "), &more)
    });
    routes.collect()
}

#[derive(Debug, Clone, PartialEq)]
enum Stage {
    Waiting { due: Millis },
    Leased { delivery: Box<Delivery>, until: Millis },
    Delivered,
    Ended(Code),
}

#[derive(Debug)]
struct Expected {
    number: u64,
    route: &'static str,
    destination: &'static str,
    priority: Priority,
    own_ttl: Millis,
    expires: Millis,
    failures: u32,
    replayed: bool,
    stage: Stage,
}

impl Expected {
    fn fail(&mut self, due: Millis) {
        self.failures += 1;
        self.stage = if self.failures >= MAX_ATTEMPTS {
            Stage::Ended(Code::RetryExhausted)
        } else {
            Stage::Waiting { due }
        };
    }
}

struct World {
    rig: Rig,
    random: StdRng,
    deliveries: Vec<Expected>,
    published: u64,
    fickle_missing_since: Option<Millis>,
}

impl World {
    fn step(&mut self) {
        match self.random.random_range(0..100) {
            0..35 => self.publish(),
            35..58 => self.receive(),
            58..82 => self.settle(),
            82..91 => self.pass_time(),
            91..94 => self.reload(),
            94..97 => self.replay(),
            _ => self.crash(),
        }
        self.end_what_is_over(self.rig.now);
        let open = self
            .deliveries
            .iter()
            .filter(|d| matches!(d.stage, Stage::Waiting { .. } | Stage::Leased { .. }));
        assert_eq!(self.rig.depth(), open.count() as u64);
    }

    fn publish(&mut self) {
        let source = ["app:x", "app:y"][self.random.random_range(0..2)];
        // Now and then enough commits in a row to push a lane's tail out to disk.
        let commits = if self.random.random_ratio(1, 30) { 45 } else { 1 };
        for _ in 0..commits {
            let mut messages = Vec::new();
            for _ in 0..self.random.random_range(1..5) {
                let priority = if commits == 1 {
                    Priority::ALL[self.random.random_range(0..5)]
                } else {
                    Priority::Normal
                };
                let own_ttl = if self.random.random_ratio(1, 4) {
                    self.random.random_range(1..20) * MINUTE + 7
                } else {
                    HOUR
                };
                self.published += 1;
                let (kind, ttl) =
                    (self.published.to_string().into(), Some(Duration::from_millis(own_ttl as u64)));
                messages.push(Message { kind, ttl, ..urgent(self.published, priority) });
                let routes = &ROUTES[..2 + usize::from(self.fickle_missing_since.is_none())];
                for (route, _, destinations) in routes.iter().filter(|(_, from, _)| *from == source) {
                    let (number, expires) = (self.published, self.rig.now + own_ttl.min(ROUTE_TTL));
                    self.deliveries.extend(destinations.iter().map(|destination| Expected {
                        number,
                        route,
                        destination,
                        priority,
                        own_ttl,
                        expires,
                        failures: 0,
                        replayed: false,
                        stage: Stage::Waiting { due: 0 },
                    }));
                }
            }
            assert!(
                self.rig
                    .publish_all(source, messages)
                    .iter()
                    .all(|outcome| matches!(outcome, Outcome::Accepted { .. }))
            );
        }
    }

    /// Which deliveries the destination may be given now.
    fn eligible(&self, destination: &str) -> Vec<usize> {
        let ordered = || self.deliveries.iter().filter(|d| d.route == "ordered");
        let is_out = ordered().any(|d| matches!(d.stage, Stage::Leased { .. }));
        let retried =
            ordered().find(|d| d.failures > 0 && matches!(d.stage, Stage::Waiting { .. })).map(|d| d.number);
        let may_go = |d: &Expected| match d.route {
            "ordered" => !is_out && retried.is_none_or(|number| number == d.number),
            "fickle" => self.fickle_missing_since.is_none(),
            _ => true,
        };
        let is_due = |d: &Expected| matches!(d.stage, Stage::Waiting { due } if due <= self.rig.now);
        let each = self.deliveries.iter().enumerate();
        each.filter(|(_, d)| d.destination == destination && is_due(d) && may_go(d))
            .map(|(index, _)| index)
            .collect()
    }

    fn receive(&mut self) {
        let (destination, credit) =
            (DESTINATIONS[self.random.random_range(0..2)], self.random.random_range(1..25));
        let mut receiver = self.rig.subscribe(destination, credit, Some(Duration::from_millis(LEASE as u64)));
        self.rig.send(Command::Finish(receiver.id));
        let given = receiver.drain();
        for (delivery, body) in given.iter().zip(bodies(&given)) {
            let eligible = self.eligible(destination);
            let is_it = |d: &Expected| d.number.to_string() == body && delivery.route == d.route;
            let index = *eligible
                .iter()
                .find(|index| is_it(&self.deliveries[**index]))
                .expect("not due, or given twice");
            let this = &self.deliveries[index];
            // Retries go by when they came due. Nothing else may pass an older message of its class.
            for other in eligible.iter().map(|other| &self.deliveries[*other]) {
                let passed = other.number < this.number && other.failures == 0 && !other.replayed;
                assert!(
                    other.priority > this.priority || other.priority == this.priority && !passed,
                    "{this:?} passed {other:?}"
                );
            }
            assert_eq!((delivery.attempt, delivery.message.priority), (this.failures + 1, this.priority));
            self.deliveries[index].stage =
                Stage::Leased { delivery: delivery.clone().into(), until: self.rig.now + LEASE };
        }
        assert!(
            given.len() == credit as usize || self.eligible(destination).is_empty(),
            "a due delivery was withheld"
        );
    }

    fn settle(&mut self) {
        let settlements = [Settlement::Delivered, Settlement::Delivered, failed(""), Settlement::Released];
        let settlement = match self.random.random_range(0..9) {
            8 => Settlement::Rejected { detail: String::new() },
            choice => settlements[choice / 2].clone(),
        };
        let (mut chosen, now) = (Vec::new(), self.rig.now);
        for expected in &mut self.deliveries {
            let is_orphan = expected.route == "fickle" && self.fickle_missing_since.is_some();
            let Stage::Leased { delivery, .. } = &expected.stage else { continue };
            if self.random.random_ratio(1, 3) {
                continue;
            }
            chosen.push((**delivery).clone());
            match settlement {
                Settlement::Delivered => expected.stage = Stage::Delivered,
                Settlement::Rejected { .. } => expected.stage = Stage::Ended(Code::DestinationRefused),
                Settlement::Released => Self::release(expected),
                Settlement::Failed { .. } if is_orphan => Self::fail_orphan(expected),
                Settlement::Failed { .. } => expected.fail(now + BACKOFF),
            }
        }
        self.rig.settle(&chosen, settlement.clone());
        assert_eq!(self.rig.settle_as("client", &chosen, settlement), 0, "a receipt worked twice");
    }

    fn release(expected: &mut Expected) {
        expected.stage = Stage::Waiting { due: 0 };
    }

    /// With no Route there is no limit on attempts.
    fn fail_orphan(expected: &mut Expected) {
        expected.failures += 1;
        expected.stage = Stage::Waiting { due: 0 };
    }

    fn pass_time(&mut self) {
        let by =
            LEAST_STEP * self.random.random_range(1..if self.published.is_multiple_of(5) { 60 } else { 5 });
        self.rig.jump(by);
    }

    fn end_what_is_over(&mut self, now: Millis) {
        for expected in &mut self.deliveries {
            let missing_since = self.fickle_missing_since.filter(|_| expected.route == "fickle");
            if matches!(expected.stage, Stage::Leased { until, .. } if until <= now) {
                if missing_since.is_some() { Self::fail_orphan(expected) } else { expected.fail(0) }
            }
            if matches!(expected.stage, Stage::Waiting { .. }) && expected.expires <= now {
                expected.stage = Stage::Ended(Code::TtlExpired);
            } else if matches!(expected.stage, Stage::Waiting { .. })
                && missing_since.is_some_and(|since| since + HOLD <= now)
            {
                expected.stage = Stage::Ended(Code::RouteConfigMissing);
            }
        }
    }

    fn reload(&mut self) {
        self.fickle_missing_since = self.fickle_missing_since.is_none().then_some(self.rig.now);
        self.rig.configure(&manifests(self.fickle_missing_since.is_none()));
    }

    fn replay(&mut self) {
        let letters = self.rig.letter_ids();
        self.rig.admin(|core| core.replay(&letters));
        for expected in self.deliveries.iter_mut().filter(|d| matches!(d.stage, Stage::Ended(_))) {
            if expected.route != "fickle" || self.fickle_missing_since.is_none() {
                expected.replayed = true;
                expected.expires = self.rig.now + expected.own_ttl.min(ROUTE_TTL);
                (expected.failures, expected.stage) = (0, Stage::Waiting { due: 0 });
            }
        }
    }

    fn crash(&mut self) {
        self.check_accounts();
        self.rig.crash();
        self.fickle_missing_since = self.fickle_missing_since.map(|_| self.rig.now);
        self.deliveries
            .iter_mut()
            .filter(|d| matches!(d.stage, Stage::Leased { .. }))
            .for_each(Self::release);
    }

    /// Each accepted delivery is listed in just the state that the model has it in, or was delivered.
    fn check_accounts(&mut self) {
        let mut balance = BTreeMap::new();
        for state in [Some(State::Pending), Some(State::Attempting), None] {
            for entry in self.rig.list(state) {
                let number = entry.message.kind.parse::<u64>().unwrap();
                let key = (
                    number,
                    entry.lane.route.to_string(),
                    entry.lane.destination.to_string(),
                    entry.state,
                    entry.reason,
                );
                *balance.entry(key).or_insert(0) += 1;
            }
        }
        for expected in &self.deliveries {
            let (state, reason) = match expected.stage {
                Stage::Waiting { .. } => (State::Pending, None),
                Stage::Leased { .. } => (State::Attempting, None),
                Stage::Ended(code) => (State::ended_by(code), Some(code)),
                Stage::Delivered => continue,
            };
            *balance
                .entry((expected.number, expected.route.into(), expected.destination.into(), state, reason))
                .or_insert(0) -= 1;
        }
        balance.retain(|_, difference| *difference != 0);
        assert_eq!(balance, BTreeMap::new(), "1 is only in the engine, -1 only in the model");
    }
}

#[test]
fn no_delivery_is_unaccounted_for_and_priority_and_order_hold() {
    for seed in seeds(12) {
        let (rig, random) = (Rig::new(&manifests(true)), StdRng::seed_from_u64(seed));
        let mut world =
            World { rig, random, deliveries: Vec::new(), published: 0, fickle_missing_since: None };
        (0..300).for_each(|_| world.step());
        world.check_accounts();

        world.rig.jump(HOUR);
        let letters = world.rig.letter_ids();
        world.rig.admin(|core| core.purge(&letters));
        let rows = ["runs", "segments", "retries", "kept"]
            .map(|table| world.rig.query(&format!("SELECT count(*) FROM {table}")));
        assert_eq!(rows, [0; 4], "rows were left behind");
    }
}
