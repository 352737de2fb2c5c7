//! Flipped bits and truncation anywhere in the database file, with the worker recovering as it would.

use std::{collections::BTreeSet, fs, path::Path, sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use turnout_model::Capabilities;
use turnout_wire::{Credit, Message, Settlement};

use super::rig::*;
use crate::{
    engine::{Selector, Subscribe, Worker},
    metrics::Metrics,
};

const MESSAGES: usize = 1200;
/// One bit apart, so that damage could take one for the other.
const DESTINATIONS: [&str; 2] = ["app:b", "app:c"];

fn manifests() -> String {
    route("both", "app:in", "app:b", "ttl: 1000d") + &route("both2", "app:in2", "app:c", "ttl: 1000d")
}

fn body(number: usize) -> String {
    format!("{number};").repeat(200)
}

/// A closed database with a backlog, part of it waiting for a retry.
fn healthy_database() -> Vec<u8> {
    let mut rig = Rig::new(&manifests());
    rig.jump(crate::engine::wall_clock() - HOUR - rig.now);
    for batch in Vec::from_iter(0..MESSAGES).chunks(40) {
        for (parity, source) in ["app:in", "app:in2"].into_iter().enumerate() {
            let numbers = batch.iter().filter(|number| *number % 2 == parity);
            rig.publish_all(
                source,
                numbers.map(|number| Message { key: number.to_string().into(), ..text(body(*number)) }),
            );
        }
    }
    for destination in DESTINATIONS {
        let taken = rig.take(destination, 10);
        rig.settle(&taken, failed("busy"));
    }
    let path = rig.dir.path().join("queue.db");
    rig.crash_and(|_| fs::read(path).unwrap()).unwrap()
}

/// How many messages arrived, and whether damage was reported. `Err` if the switch refused to start.
async fn drain(dir: &Path, database: &[u8]) -> anyhow::Result<(usize, bool)> {
    fs::write(dir.join("queue.db"), database)?;
    fs::write(dir.join("lock"), "used")?;
    let metrics = Arc::new(Metrics::new());
    let (engine, worker) = Worker::start(dir, metrics.clone()).await?;
    let (mut arrived, mut quiet_rounds) = (BTreeSet::new(), 0);
    while engine.configure(config(&manifests(), None)).await.is_err() {}
    for _ in 0..1000 {
        let before = arrived.len();
        for (parity, destination) in DESTINATIONS.into_iter().enumerate() {
            let (selector, credit) =
                (Selector::Destination(destination.parse()?), Credit { messages: 500, bytes: u64::MAX });
            let subscribe = Subscribe {
                selector,
                owner: "a".into(),
                lease: None,
                capabilities: Capabilities::default(),
                credit,
            };
            for delivery in engine.subscribe(subscribe).finish().await {
                let number: usize = delivery.message.key.parse()?;
                assert_eq!((number % 2, &delivery.message.body[..]), (parity, body(number).as_bytes()));
                arrived.insert(number);
                engine.settle(
                    "a".into(),
                    Vec::from_iter(Some(delivery.receipt..delivery.receipt + 1)),
                    Settlement::Delivered,
                );
            }
        }
        let is_up = engine.snapshot().await.is_ok();
        quiet_rounds = if is_up && arrived.len() == before { quiet_rounds + 1 } else { 0 };
        if quiet_rounds == 2 {
            // A wrong due time only delays a retry, which is still listed.
            let waiting =
                engine.snapshot().await?.lanes.iter().map(|lane| lane.retrying as usize).sum::<usize>();
            worker.stop().await?;
            return Ok((arrived.len() + waiting, metrics.store_damage.get() > 0));
        }
        if !is_up {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
    panic!("the store never recovered");
}

#[tokio::test]
async fn a_flipped_bit_alters_nothing_and_is_reported_if_it_costs_anything() {
    let healthy = healthy_database();
    assert_eq!(drain(TempDir::new().unwrap().path(), &healthy).await.unwrap(), (MESSAGES, false));
    // Most of the file is bodies or empty. Half the flips go to the pages of tables and indexes.
    let used: Vec<_> = (0..healthy.len()).filter(|at| healthy[*at] != 0).collect();
    let bookkeeping: Vec<_> =
        used.iter().copied().filter(|at| !healthy[*at].is_ascii_digit() && healthy[*at] != b';').collect();
    let (mut flips, mut harmless, mut refused, mut lost) = (0, 0, 0, 0);
    for seed in seeds(24) {
        let (mut random, mut damaged, dir) =
            (StdRng::seed_from_u64(seed), healthy.clone(), TempDir::new().unwrap());
        let places = if seed % 2 == 0 {
            &used
        } else {
            &bookkeeping[..bookkeeping.partition_point(|at| *at < 24 << 14)].to_vec()
        };
        damaged[places[random.random_range(0..places.len())]] ^= 1 << random.random_range(0..8);
        flips += 1;
        match drain(dir.path(), &damaged).await {
            Ok((MESSAGES, _)) => harmless += 1,
            Ok((arrived, reported)) => {
                assert!(reported && arrived > 0, "{arrived} arrived; reported: {reported}");
                lost += MESSAGES - arrived;
            }
            Err(error) => {
                println!("{error:#}");
                assert_eq!(fs::metadata(dir.path().join("queue.db")).unwrap().len(), healthy.len() as u64);
                refused += 1;
            }
        }
    }
    println!(
        "{flips} flips: {harmless} harmless, {refused} refusals to start, {lost} messages reported lost"
    );
    assert!(refused * 4 < flips);
}

#[tokio::test]
async fn a_truncated_database_gives_up_what_it_still_holds_and_is_kept() {
    let healthy = healthy_database();
    for eighths in [5, 6, 7] {
        let (dir, size) = (TempDir::new().unwrap(), healthy.len() * eighths / 8 + 100);
        let (arrived, reported) = drain(dir.path(), &healthy[..size]).await.unwrap();
        assert!(reported && (MESSAGES / 4..MESSAGES).contains(&arrived), "{arrived} arrived");
        assert_eq!(fs::read(dir.path().join("queue.damaged.db")).unwrap(), healthy[..size]);
    }
    let dir = TempDir::new().unwrap();
    let refusal = drain(dir.path(), &healthy[..200]).await.unwrap_err();
    assert!(format!("{refusal:#}").contains("restore a backup"), "{refusal:#}");
    assert_eq!(fs::read(dir.path().join("queue.db")).unwrap(), healthy[..200]);
}

#[tokio::test]
async fn damage_to_the_log_of_a_crashed_switch_is_reported() {
    let mut rig = Rig::new(&manifests());
    rig.jump(crate::engine::wall_clock() - rig.now);
    for number in (0..40).step_by(2) {
        rig.publish("app:in", Message { key: number.to_string().into(), ..text(body(number)) });
    }
    let [database, mut log] =
        ["queue.db", "queue.db-wal"].map(|name| fs::read(rig.dir.path().join(name)).unwrap());
    for is_damaged in [false, true] {
        let (dir, middle) = (TempDir::new().unwrap(), log.len() / 2);
        log[middle] ^= u8::from(is_damaged);
        fs::write(dir.path().join("queue.db-wal"), &log).unwrap();
        let (arrived, reported) = drain(dir.path(), &database).await.unwrap();
        assert_eq!((arrived < 20, reported), (is_damaged, is_damaged));
    }
}
