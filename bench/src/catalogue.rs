//! Every scenario, with its targets. Counts are chosen so that a run takes a second or two.

use std::num::NonZeroU32;

use serde_json::json;
use turnout_workload::Work;

use crate::{
    sample::*,
    scenario::{
        Bound::{AtLeast, AtMost, Under},
        Entrant, Scenario, Target,
    },
    studies::{backlog, floor, idle, tools},
    systems::{
        Shape, bare, edri, jetstream, mosquitto, plugin, redis, replicated, sidecar, switch::Security,
        turnout,
    },
};

const TURNOUT: &str = "Turnout";
const TURNOUT_TLS: &str = "Turnout, TLS";
const JETSTREAM: &str = "JetStream, no fsync";
const REDIS: &str = "Redis, no fsync";
const REDIS_ALWAYS: &str = "Redis, fsync always";

const THROUGHPUT: [Measure; 5] = [RATE, MESSAGES, SERVER_CPU, DRIVER_CPU, PEAK];
const TWO_ENDS: [Measure; 6] = [RATE, MESSAGES, SERVER_CPU, FAR_CPU, DRIVER_CPU, PEAK];

/// `can_sync` is whether the installed JetStream can fsync before it acknowledges.
pub fn all(can_sync: bool) -> Vec<Scenario> {
    vec![
        link("128b", "Link protocol, 128 B", small(200_000), 5.0, can_sync),
        link("1kib", "Link protocol, 1 KiB", Work::new(1 << 10, 100_000, 2000), 3.0, can_sync),
        link("64kib", "Link protocol, 64 KiB", Work::new(64 << 10, 4000, 64), 2.0, can_sync),
        routed(),
        shaped("fan-out", "Fan-out to 10", small(40_000), Shape { fan_out: 10, ..Shape::PAIR }),
        shaped(
            "many",
            "100 publishers to 100 destinations",
            Work::new(128, 1000, 100),
            Shape { groups: 100, ..Shape::PAIR },
        ),
        single(can_sync),
        open_loop(),
        replicas("replicas", "Replicas on JetStream, 128 B", small(4000), 25.0),
        replicas("replicas-64kib", "Replicas on JetStream, 64 KiB", Work::new(64 << 10, 1000, 64), 1.0),
        edri(),
        http(),
        http_batch(),
        sidecar(),
        mqtt(),
        webhook(),
        plugin(),
        backlog(),
        absent(),
        idle(),
        tools(),
    ]
}

pub fn names() -> Vec<&'static str> {
    all(false).iter().map(|scenario| scenario.name).collect()
}

fn small(count: u32) -> Work {
    Work::new(128, count, 2000)
}

fn on_link(name: &'static str, work: Work, shape: Shape, security: Security) -> Entrant {
    Entrant::new(name, work, async move |site, work| turnout::link(site, work, shape, security).await)
}

fn on_jetstream(work: Work, shape: Shape) -> Entrant {
    Entrant::new(JETSTREAM, work, async move |site, work| jetstream::measure(site, work, shape, "").await)
}

fn on_jetstream_always(work: Work) -> Entrant {
    Entrant::new("JetStream, fsync always", work, async |site, work| {
        jetstream::measure(site, work, Shape::PAIR, "sync_interval: always").await
    })
}

fn on_redis(name: &'static str, work: Work, fsync: &'static str) -> Entrant {
    Entrant::new(name, work, async move |site, work| redis::measure(site, work, fsync).await)
}

/// With the figures that most scenarios show.
fn scenario(name: &'static str, title: &'static str, about: impl Into<String>) -> Scenario {
    Scenario { name, title, about: about.into(), measures: THROUGHPUT.into(), ..Scenario::default() }
}

fn link(name: &'static str, title: &'static str, work: Work, factor: f64, can_sync: bool) -> Scenario {
    let mut entrants = vec![
        on_link(TURNOUT, work, Shape::PAIR, Security::Plain).times(factor),
        on_link(TURNOUT_TLS, work, Shape::PAIR, Security::Tls).times(factor),
        on_jetstream(work, Shape::PAIR),
        on_redis(REDIS, work, "everysec"),
        on_redis(REDIS_ALWAYS, work, "always").times(0.5),
    ];
    entrants.extend(can_sync.then(|| on_jetstream_always(Work { count: 4000, ..work })));
    let target = |ours| Target::new(ours, RATE, AtLeast(factor)).of(JETSTREAM).of(REDIS);
    Scenario {
        entrants,
        targets: vec![target(TURNOUT), target(TURNOUT_TLS)],
        ..scenario(
            name,
            title,
            format!("One publisher and one consumer, with {} messages in flight.", work.window),
        )
    }
}

fn routed() -> Scenario {
    let work = small(100_000);
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, work, turnout::routed).times(4.0),
            on_jetstream(work, Shape { has_ids: true, ..Shape::PAIR }),
        ],
        targets: vec![Target::new(TURNOUT, RATE, AtLeast(2.0)).of(JETSTREAM)],
        ..scenario(
            "routed",
            "Ids, a `when`, a Policy and 1,000 Routes",
            "128 B. JetStream has only the message ids.",
        )
    }
}

fn shaped(name: &'static str, title: &'static str, work: Work, shape: Shape) -> Scenario {
    let about = format!(
        "128 B, {} in flight for each publisher. A message counts once, however many receive it.",
        work.window
    );
    Scenario {
        entrants: vec![on_link(TURNOUT, work, shape, Security::Plain).times(4.0), on_jetstream(work, shape)],
        targets: vec![Target::new(TURNOUT, RATE, AtLeast(3.0)).of(JETSTREAM)],
        ..scenario(name, title, about)
    }
}

fn single(can_sync: bool) -> Scenario {
    const FLOOR: &str = "Bare fsync and round trip";
    let work = Work::new(128, 2000, 1);
    let mut entrants = vec![
        on_link(TURNOUT, work, Shape::PAIR, Security::Plain),
        Entrant::new(FLOOR, work, floor::measure),
        on_redis(REDIS_ALWAYS, work, "always"),
    ];
    entrants.extend(can_sync.then(|| on_jetstream_always(work)));
    let about =
        "128 B. The baseline is a thread that reads from loopback, appends to a file, fsyncs and answers.";
    Scenario {
        entrants,
        measures: vec![ACK_P50, ACK_P99, RECEIVE_P50, MESSAGES, SERVER_CPU],
        targets: vec![Target::new(TURNOUT, ACK_P50, AtMost(1.5)).of(FLOOR)],
        ..scenario("single", "One message at a time", about)
    }
}

fn open_loop() -> Scenario {
    let work = Work { rate: NonZeroU32::new(50_000), ..Work::new(128, 100_000, 50_000) };
    let about =
        "128 B, sent on schedule whatever the server does. Latency counts from when a message was due.";
    Scenario {
        entrants: vec![
            on_link(TURNOUT, work, Shape::PAIR, Security::Plain),
            on_redis(REDIS_ALWAYS, work, "always"),
        ],
        measures: vec![RECEIVE_P50, RECEIVE_P99, RECEIVE_MAX, RATE, SERVER_CPU],
        targets: vec![Target::new(TURNOUT, RECEIVE_P99, Under(1.0)).of(REDIS_ALWAYS)],
        ..scenario("open-loop", "50,000 a second, open loop", about)
    }
}

fn replicas(name: &'static str, title: &'static str, work: Work, factor: f64) -> Scenario {
    const DIRECT: &str = "JetStream, used directly";
    let about = "Three NATS servers with `sync_interval: always`, and a stream on all three. Turnout's publisher \
                 is at one replica and its consumer at another.";
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, work, replicated::turnout).times(factor),
            Entrant::new(DIRECT, work, replicated::direct),
        ],
        measures: vec![RATE, MESSAGES, ACK_P50, RECEIVE_P50],
        targets: vec![Target::new(TURNOUT, RATE, AtLeast(0.7)).of(DIRECT)],
        ..scenario(name, title, about)
    }
}

fn edri() -> Scenario {
    const OWN: &str = "EDRI's switch, in memory";
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, small(500_000), edri::turnout),
            Entrant::new(OWN, small(10_000), edri::own_switch),
        ],
        targets: vec![Target::new(TURNOUT, RATE, AtLeast(50.0)).of(OWN)],
        ..scenario("edri", "EDRI version 2", "128 B events from one router to another, 2,000 in flight.")
    }
}

fn http() -> Scenario {
    const BARE: &str = "Bare axum handler";
    let work = Work::new(128, 60_000, 1);
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, work, async |site, work| turnout::http_single(site, work, 64).await),
            Entrant::new(BARE, work, async |site, work| bare::alone(site, work, 64).await).times(2.0),
        ],
        targets: vec![Target::new(TURNOUT, RATE, AtLeast(0.6)).of(BARE)],
        ..scenario(
            "http",
            "HTTP, a message a request",
            "128 B on 64 connections. Turnout also delivers them, over a link.",
        )
    }
}

fn http_batch() -> Scenario {
    let work = small(150_000);
    let about =
        "128 B as base64, 500 to a request on 4 connections. Receiving and acknowledging use HTTP too.";
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, work, turnout::http_batch).times(2.0),
            on_jetstream(work, Shape::PAIR),
        ],
        targets: vec![Target::new(TURNOUT, RATE, AtLeast(2.0)).of(JETSTREAM)],
        ..scenario("http-batch", "HTTP batches", about)
    }
}

fn sidecar() -> Scenario {
    use sidecar::Protocol::{Edri, Link};
    let about = "128 B. Both clients share one sidecar, which reaches the switch over TLS, as direct link clients do.";
    let mut scenario = scenario("sidecar", "Through the sidecar", about);
    scenario.measures.insert(3, sidecar::CPU);
    for (through, direct, protocol, count) in [
        ("Turnout, link by sidecar", "Link, direct", Link, 1_000_000),
        ("Turnout, EDRI by sidecar", "EDRI, direct", Edri, 300_000),
    ] {
        scenario.entrants.extend([(through, true), (direct, false)].map(|(name, has_sidecar)| {
            Entrant::new(name, small(count), async move |site, work| {
                sidecar::measure(site, work, protocol, has_sidecar).await
            })
        }));
        scenario.targets.push(Target::new(through, RATE, AtLeast(0.6)).of(direct));
    }
    scenario
}

/// The far end is the limit if it spends more CPU on a message than the switch does.
fn limited_by_far_end(ours: &'static str) -> Target {
    Target::new(ours, SERVER_CPU, AtMost(1.0)).of_its(FAR_CPU)
}

fn mqtt() -> Scenario {
    const OUT: &str = "Turnout to Mosquitto";
    const IN: &str = "Turnout from Mosquitto";
    let work = Work::new(128, 40_000, 1000);
    let about = "128 B at QoS 1. Turnout takes the place of the publisher or the subscriber. The broker keeps nothing on disk.";
    Scenario {
        entrants: vec![
            Entrant::new(OUT, work, mosquitto::from_turnout),
            Entrant::new(IN, work, mosquitto::to_turnout),
            Entrant::new("Mosquitto alone", work, mosquitto::alone),
        ],
        measures: TWO_ENDS.into(),
        targets: vec![limited_by_far_end(OUT), limited_by_far_end(IN)],
        ..scenario("mqtt", "MQTT", about)
    }
}

fn webhook() -> Scenario {
    let about = "128 B to a bare axum handler, with the default of 16 requests in flight.";
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, small(30_000), bare::from_turnout),
            Entrant::new("The receiver alone", Work::new(128, 60_000, 1), async |site, work| {
                bare::alone(site, work, 16).await
            }),
        ],
        measures: TWO_ENDS.into(),
        targets: vec![limited_by_far_end(TURNOUT)],
        ..scenario("webhook", "Webhooks", about)
    }
}

fn plugin() -> Scenario {
    const WIDE: &str = "Turnout, `concurrency: 256`";
    let about = "128 B to a Python plugin on relayfabric-sdk, which sends each back. So a message crosses the switch twice.";
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, small(30_000), async |site, work| {
                plugin::echo(site, work, json!({})).await
            }),
            Entrant::new(WIDE, small(60_000), async |site, work| {
                plugin::echo(site, work, json!({"concurrency": 256})).await
            }),
        ],
        measures: TWO_ENDS.into(),
        targets: vec![limited_by_far_end(TURNOUT), limited_by_far_end(WIDE)],
        ..scenario("plugin", "Plugins", about)
    }
}

fn backlog() -> Scenario {
    use backlog::{BODIES, DISK, DISK_LEFT, DRAIN, FILL, MOST_LEFT, READY};
    let about =
        "Filled with no receiver, killed, started again and drained. Run once, with the page cache warm.";
    Scenario {
        entrants: vec![Entrant::new(TURNOUT, small(10_000_000), backlog::fill_and_drain)],
        measures: backlog::MEASURES.into(),
        targets: vec![
            Target::new(TURNOUT, PEAK, Under(100.0)),
            Target::new(TURNOUT, READY, AtMost(2.0)),
            Target::new(TURNOUT, DRAIN, AtLeast(1.0)).of_its(FILL),
            Target::new(TURNOUT, DISK, AtMost(2.0)).of_its(BODIES),
            Target::new(TURNOUT, DISK_LEFT, AtMost(MOST_LEFT)).of_its(DISK),
        ],
        is_slow: true,
        ..scenario("backlog", "A backlog of 10,000,000 x 128 B", about)
    }
}

fn absent() -> Scenario {
    const WITH: &str = "Turnout, with the backlog";
    const WITHOUT: &str = "Turnout, without it";
    let about = "Single messages on one Route, while others wait on another for a receiver that never comes.";
    Scenario {
        entrants: vec![
            Entrant::new(WITH, small(1_000_000), backlog::beside),
            Entrant::new(WITHOUT, small(0), backlog::beside),
        ],
        measures: vec![MESSAGES, RECEIVE_P50, RECEIVE_P99, RECEIVE_MAX],
        targets: vec![Target::new(WITH, RECEIVE_P50, AtMost(1.1)).of(WITHOUT)],
        ..scenario("absent", "Beside 1,000,000 waiting deliveries", about)
    }
}

fn idle() -> Scenario {
    const SIDECAR: &str = "Turnout's sidecar";
    let about = "Link connections that send only heartbeats. The sidecar is connected over TLS, and has carried a message. Linux counts CPU in steps of 10 ms. Run once.";
    Scenario {
        entrants: vec![
            Entrant::new(TURNOUT, small(10_000), idle::measure),
            Entrant::new(SIDECAR, Work::new(128, 1, 1), idle::sidecar),
        ],
        measures: idle::MEASURES.into(),
        targets: vec![
            Target::new(TURNOUT, idle::RESIDENT, Under(15.0)),
            Target::new(TURNOUT, idle::CPU, AtMost(0.0)),
            Target::new(TURNOUT, idle::EACH, Under(20.0)),
            Target::new(SIDECAR, idle::RESIDENT, Under(10.0)),
        ],
        is_slow: true,
        ..scenario("idle", "Idle, and 10,000 idle connections", about)
    }
}

fn tools() -> Scenario {
    const USUAL: &str = "Turnout, usual size";
    const LARGE: &str = "Turnout, ten times";
    let about = "A command's time includes starting it, and a reload's the 200 ms that the switch waits for a save to end. Run once.";
    Scenario {
        entrants: vec![
            Entrant::new(USUAL, small(10_000), tools::measure),
            Entrant::new(LARGE, small(100_000), tools::measure),
        ],
        measures: tools::measures(),
        targets: tools::durations()
            .map(|duration| Target::new(LARGE, duration, AtMost(10.0)).of(USUAL))
            .into(),
        is_slow: true,
        ..scenario("tools", "Tools", about)
    }
}
