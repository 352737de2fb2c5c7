//! Power cuts and failed writes at random points: in commits, checkpoints, compaction, replay, recovery
//! and first start. Whatever was acknowledged is written down, and looked for afterwards.

use std::{collections::BTreeSet, sync::Arc};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use tokio::sync::{broadcast, oneshot};
use turnout_model::Capabilities;
use turnout_wire::{Attachment, Bytes, Credit, Delivery, Message, Outcome, Settlement};

use super::{
    faulty_disk::{Disk, Failure},
    rig::*,
};
use crate::{
    engine::{Command, Publish, Selector, Sink, Subscribe, core::Core},
    metrics::Metrics,
    store::{DataDir, Millis, Result, Run},
};

const CUTS_PER_SEED: usize = 10;
/// Every message goes to the first two. Few go to the last, which leaves stragglers to compact.
const DESTINATIONS: [&str; 3] = ["app:a", "app:b", "app:rare"];

fn message(number: u64) -> Message {
    let content = |length: u64| Bytes::from(format!("{number};").repeat(length as usize));
    let file = Attachment { filename: "f".into(), mime: "x/y".into(), data: content(300) };
    Message {
        key: number.to_string().into(),
        kind: if number.is_multiple_of(17) { "rare" } else { "" }.into(),
        attachments: Vec::from_iter(number.is_multiple_of(29).then_some(file)),
        ..Message::new(content(1 + number * 7919 % 600))
    }
}

fn deliveries_of(number: u64) -> impl Iterator<Item = (u64, &'static str)> {
    DESTINATIONS[..2 + usize::from(number.is_multiple_of(17))]
        .iter()
        .map(move |destination| (number, *destination))
}

struct Machine {
    dir: DataDir,
    /// Run on the store once it is open.
    tuning: &'static str,
    random: StdRng,
    now: Millis,
    numbers: u64,
    acknowledged: BTreeSet<u64>,
    /// A receiver has said "delivered", though the switch may not have heard.
    arrived: BTreeSet<(u64, &'static str)>,
    /// The switch has confirmed that.
    confirmed: BTreeSet<(u64, &'static str)>,
    broken_promises: Vec<String>,
}

impl Machine {
    fn boot(&self) -> Result<Core> {
        let store = self.dir.open()?;
        assert!(store.lost_commits == 0 || self.tuning.contains("NORMAL"), "a cut was taken for damage");
        store.run_sql(self.tuning)?;
        let mut core = Core::load(store, self.now, Arc::new(Metrics::new()), broadcast::Sender::new(1))?;
        let rare = route("rare", "app:in", "app:rare", "when: 'kind == \"rare\"'");
        core.configure(config(
            &(route("fan", "app:in", "app:a, app:b", "retry: {backoff: [1s]}") + &rare),
            None,
        ));
        Ok(core)
    }

    fn work(&mut self, core: &mut Core) -> Result<()> {
        match self.random.random_range(0..10) {
            0..4 => {
                let first = self.numbers;
                self.numbers += self.random.random_range(1..20);
                self.publish(core, (first..self.numbers).collect()).map(drop)
            }
            4..8 => {
                let destination = DESTINATIONS[self.random.random_range(0..21) / 10];
                let others = [failed(""), Settlement::Rejected { detail: String::new() }];
                let settlement =
                    others.get(self.random.random_range(0..8)).cloned().unwrap_or(Settlement::Delivered);
                self.receive(core, destination, settlement).map(drop)
            }
            8 => Self::replay(core),
            _ => {
                self.now += 3 * SECOND;
                core.turn(self.now, [])
            }
        }
    }

    fn publish(&mut self, core: &mut Core, numbers: Vec<u64>) -> Result<Vec<Outcome>> {
        let publish = Publish::from_client(
            "client".into(),
            "app:in".parse().unwrap(),
            numbers.iter().copied().map(message).collect(),
        );
        let (done, mut answer) = oneshot::channel();
        let turn = core.turn(self.now, [Command::Publish(publish, done)]);
        // An answer counts even if the turn went on to fail.
        let outcomes = answer.try_recv().unwrap_or_default();
        assert!(outcomes.iter().all(|outcome| refusal(outcome).is_none()));
        self.acknowledged.extend(&numbers[..outcomes.len()]);
        turn.map(|()| outcomes)
    }

    fn receive(
        &mut self,
        core: &mut Core,
        destination: &'static str,
        settlement: Settlement,
    ) -> Result<usize> {
        let (selector, credit) =
            (Selector::Destination(destination.parse().unwrap()), Credit { messages: 30, bytes: u64::MAX });
        let subscribe = Subscribe {
            selector,
            owner: "client".into(),
            lease: None,
            capabilities: Capabilities::default(),
            credit,
        };
        let (sink, mut given) = Sink::channel(&Default::default());
        core.turn(self.now, [Command::Subscribe(0, subscribe, sink), Command::Finish(0)])?;
        let given: Vec<Delivery> = given.try_recv().map(|handover| handover.deliveries).unwrap_or_default();
        let mut settled = Vec::new();
        for Delivery { message: got, .. } in &given {
            let (number, sent) = (got.key.parse().unwrap(), message(got.key.parse().unwrap()));
            assert_eq!((&got.body, &got.attachments), (&sent.body, &sent.attachments));
            if self.confirmed.contains(&(number, destination)) {
                self.broken_promises
                    .push(format!("{number} came back to {destination} after its ack was confirmed"));
            }
            settled.extend((settlement == Settlement::Delivered).then_some((number, destination)));
        }
        self.arrived.extend(&settled);
        let receipts = given.iter().map(|delivery| delivery.receipt..delivery.receipt + 1).collect();
        let (done, mut answer) = oneshot::channel();
        let done = self.random.random_bool(0.5).then_some(done);
        let turn =
            core.turn(self.now, [Command::Settle { owner: "client".into(), receipts, settlement, done }]);
        self.confirmed.extend(settled.iter().take(answer.try_recv().unwrap_or(0) as usize));
        turn.map(|()| given.len())
    }

    fn replay(core: &mut Core) -> Result<()> {
        core.save()?;
        let letters: Vec<_> =
            core.store.oldest_letters(usize::MAX >> 1)?.iter().map(|letter| letter.id).collect();
        assert_eq!(core.replay(&letters)?.kept, []);
        core.commit()
    }

    /// Works until something fails, or for long enough.
    fn run(&mut self) -> Result<()> {
        let mut core = self.boot()?;
        (0..60).try_for_each(|_| self.work(&mut core))
    }

    fn audit(&mut self) -> Result<()> {
        let mut core = self.boot()?;
        self.now += 2 * HOUR;
        Self::replay(&mut core)?;
        for destination in DESTINATIONS {
            while self.receive(&mut core, destination, Settlement::Delivered)? > 0 {}
        }
        // A fan-out is whole or absent, whether or not it was acknowledged.
        let stored = self.acknowledged.iter().copied().chain(self.arrived.iter().map(|(number, _)| *number));
        let lost = stored.flat_map(deliveries_of).filter(|delivery| !self.arrived.contains(delivery));
        self.broken_promises
            .extend(lost.map(|(number, destination)| format!("{number} never reached {destination}")));
        let again = self.publish(&mut core, self.acknowledged.iter().copied().collect())?;
        let forgotten = again.iter().filter(|outcome| !matches!(outcome, Outcome::Duplicate { .. })).count();
        self.broken_promises.extend((forgotten > 0).then(|| format!("{forgotten} keys were forgotten")));
        Ok(())
    }
}

/// Returns how many messages were acknowledged, and the promises that were broken.
fn survive(seed: u64, tuning: &'static str) -> (usize, Vec<String>) {
    let path = TempDir::new().unwrap();
    let (disk, dir, random) =
        (Disk::under(path.path()), DataDir::lock(path.path()).unwrap(), StdRng::seed_from_u64(seed));
    let (acknowledged, arrived, confirmed, broken_promises) = Default::default();
    let mut machine = Machine {
        dir,
        tuning,
        random,
        now: HOUR,
        numbers: 1,
        acknowledged,
        arrived,
        confirmed,
        broken_promises,
    };
    for _ in 0..CUTS_PER_SEED {
        // Early failures fall in the first start, or in the recovery from the last cut.
        for failure in
            [Failure::Hiccup, Failure::PowerCut].into_iter().skip(machine.random.random_range(0..2))
        {
            let horizon = [60, 1500][usize::from(machine.random.random_bool(0.75))];
            disk.fail_after(machine.random.random_range(0..horizon), failure);
            let mut outcome = machine.run();
            while failure == Failure::PowerCut && outcome.is_ok() {
                outcome = machine.run();
            }
        }
        disk.reboot(&mut machine.random);
    }
    if let Err(error) = machine.audit() {
        machine.broken_promises.push(error.to_string());
    }
    disk.discard();
    (machine.acknowledged.len(), machine.broken_promises)
}

#[test]
fn nothing_acknowledged_is_lost_to_power_cuts_or_failed_writes() {
    let (mut cuts, mut acknowledged) = (0, 0);
    for seed in seeds(6) {
        let (count, broken_promises) = survive(seed, "PRAGMA wal_autocheckpoint = 40");
        assert_eq!(broken_promises, [""; 0]);
        (cuts, acknowledged) = (cuts + CUTS_PER_SEED, acknowledged + count);
    }
    println!("{cuts} power cuts, {acknowledged} acknowledged messages, none lost");
    assert!(acknowledged > cuts);
}

#[test]
fn without_the_fsync_before_each_acknowledgement_the_same_cuts_lose_messages() {
    // One seed's cuts may all fall in checkpoints, which sync even so.
    let mut broken_promises = (0..10)
        .flat_map(|seed| survive(seed, "PRAGMA wal_autocheckpoint = 40; PRAGMA synchronous = NORMAL").1);
    assert!(broken_promises.any(|promise| promise.contains("never reached")));
}

#[test]
fn a_commit_reaches_the_disk_in_few_writes() {
    let dir = TempDir::new().unwrap();
    let disk = Disk::under(dir.path());
    let mut store = DataDir::lock(dir.path()).unwrap().open().unwrap();
    store.set_state("large", Some(&[1; 1 << 20])).unwrap();
    // SQLite itself makes two for each of its 64 pages.
    disk.fail_after(24, Failure::PowerCut);
    store.commit().unwrap();
}

#[test]
fn a_message_larger_than_the_page_cache_goes_to_the_log_once() {
    let dir = TempDir::new().unwrap();
    let disk = Disk::under(dir.path());
    let mut store = DataDir::lock(dir.path()).unwrap().open().unwrap();
    // It has 192 blocks.
    disk.fail_after(220, Failure::PowerCut);
    store.insert_run(Run::of_one(1, vec![1; 12 << 20].into())).unwrap();
    store.commit().unwrap();
}
