//! What the order of entries settles, and that a checkpoint is as good as the entries before it.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use turnout_wire::Priority;

use super::*;
use crate::{
    engine::desk::Quota,
    jetstream::entry::{Batch, Claim, Content, End, Gate, Item, Passed, Resend},
};

const FOREVER: Millis = Millis::MAX;

fn lane(number: u8) -> LaneKey {
    LaneKey { route: format!("route-{number}").into(), destination: "app:out".parse().unwrap(), copy: 0 }
}

fn no_quota() -> Quota {
    serde_json::from_str("{}").unwrap()
}

/// One message for lanes 0 and 1.
fn batch(priority: Priority, expires: Millis) -> Batch {
    let verdicts = vec![Verdict::Queue { priority, expires }; 2];
    let attachments = vec![([7; 32], 10..20)];
    let passed = Passed { kind: "".into(), size: 10, created_at: None, record: 0..10, attachments, verdicts };
    Batch {
        source: "app:in".parse().unwrap(),
        can_be_told: true,
        is_for_mailbox: false,
        resend: None,
        ways: vec![(lane(0), no_quota()), (lane(1), no_quota())],
        keys_expire: FOREVER,
        items: vec![Item { id: None, key: None, echo: None, screened: Ok(passed) }],
    }
}

fn publish() -> Op {
    Op::Publish(batch(Priority::Normal, FOREVER))
}

/// Lane 0 is ordered.
fn claim(messages: u64, budget: u64) -> Op {
    let gates = vec![
        (lane(0), Gate { ordered: true, lease_limit: 1 }),
        (lane(1), Gate { ordered: false, lease_limit: 99 }),
    ];
    Op::Claim(Claim {
        consumer: 0,
        owner: "out".into(),
        deadline: None,
        messages,
        bytes: u64::MAX,
        budget,
        gates,
    })
}

fn settle(owner: &str, receipts: std::ops::Range<u64>, end: End) -> Op {
    Op::Settle { owner: Some(owner.into()), receipts: vec![receipts], end }
}

fn header(ledger: &Ledger, session: SessionId, now: Millis) -> Header {
    let number = ledger.books.sessions.get(&session).map_or(0, |session| session.number) + 1;
    Header { session, number, now, ..ledger.checkpoint_header() }
}

fn apply(ledger: &mut Ledger, header: Header, op: Op) -> Option<Effects> {
    let at = ledger.books.position + 1;
    ledger.apply(
        at,
        &Opened { header, ops: Vec::new(), cargo: vec![Extent { at, offset: 0, length: 20 }] },
        vec![op],
    )
}

fn write(ledger: &mut Ledger, session: SessionId, op: Op) -> Applied {
    apply(ledger, header(ledger, session, 0), op).unwrap().applied.remove(0)
}

fn leased(ledger: &mut Ledger, session: SessionId, claim: Op) -> std::ops::Range<u64> {
    let Applied::Leased(receipts) = write(ledger, session, claim) else { panic!("not a claim") };
    receipts
}

#[test]
fn an_entry_that_was_stored_twice_counts_once() {
    let mut ledger = Ledger::fresh(0);
    let header = header(&ledger, 1, 0);
    assert_eq!([(); 2].map(|()| apply(&mut ledger, header, publish()).is_some()), [true, false]);
    assert_eq!(ledger.books.open.len(), 2);
}

#[test]
fn a_resend_through_another_replica_gets_the_first_answer() {
    let mut ledger = Ledger::fresh(0);
    let resend = || {
        let resend = Some(Resend { producer: vec![1], batch: 5, oldest_unanswered: 5 });
        Op::Publish(Batch { resend, ..batch(Priority::Normal, FOREVER) })
    };
    let (Applied::Published(first), Applied::Repeated(second)) =
        (write(&mut ledger, 1, resend()), write(&mut ledger, 2, resend()))
    else {
        panic!("the resend was stored")
    };
    assert_eq!((second, ledger.books.messages.len()), (vec![first[0].0.clone()], 1));
}

#[test]
fn a_closed_session_loses_its_leases_and_values_and_its_late_entries_do_nothing() {
    let mut ledger = Ledger::fresh(0);
    write(&mut ledger, 1, publish());
    let last_heard = ledger.books.position;
    write(&mut ledger, 1, Op::Set { key: "here".into(), value: Some(vec![]), fleeting: true });
    assert_eq!(leased(&mut ledger, 1, claim(9, 9)).count(), 2);
    write(&mut ledger, 2, Op::Close { session: 1, last_heard });
    assert_eq!(ledger.books.leases.len(), 2, "it has been heard since");
    let (late, last_heard) = (header(&ledger, 1, 0), ledger.books.position);
    write(&mut ledger, 2, Op::Close { session: 1, last_heard });
    assert!(ledger.books.values.is_empty() && apply(&mut ledger, late, publish()).is_none());
    let receipts = leased(&mut ledger, 2, claim(9, 9));
    assert_eq!(
        Vec::from_iter(receipts.map(|receipt| ledger.leased(receipt).unwrap().1.failed_attempts)),
        [0, 0]
    );
}

#[test]
fn a_mailbox_gives_a_second_consumer_nothing_while_the_first_holds_some() {
    let mut ledger = Ledger::fresh(0);
    let one = || {
        let Op::Claim(claim) = claim(1, 1) else { unreachable!() };
        Op::Claim(Claim { gates: vec![(lane(0), Gate { ordered: true, lease_limit: 99 })], ..claim })
    };
    (0..3).for_each(|_| drop(write(&mut ledger, 1, publish())));
    assert_eq!([1, 2, 1].map(|session| leased(&mut ledger, session, one()).count()), [1, 0, 1]);
    write(&mut ledger, 2, Op::Close { session: 1, last_heard: u64::MAX });
    let receipt = leased(&mut ledger, 2, one()).start;
    assert_eq!(ledger.leased(receipt).unwrap().0.place.0, 1);
}

#[test]
fn only_its_owner_settles_a_lease_and_only_emergencies_pass_a_spent_budget() {
    let mut ledger = Ledger::fresh(0);
    write(&mut ledger, 1, publish());
    assert!(leased(&mut ledger, 1, claim(9, 0)).is_empty());
    write(&mut ledger, 1, Op::Publish(batch(Priority::Emergency, FOREVER)));
    let receipts = leased(&mut ledger, 1, claim(9, 0));
    assert!(matches!(
        write(&mut ledger, 2, settle("other", receipts.clone(), End::Delivered)),
        Applied::Count(0)
    ));
    assert!(matches!(write(&mut ledger, 2, settle("out", receipts, End::Delivered)), Applied::Count(2)));
}

#[test]
fn the_floor_stays_below_live_content_and_below_what_a_replica_has_yet_to_read() {
    let mut ledger = Ledger::fresh(0);
    let floor_after_a_round = |ledger: &mut Ledger| {
        write(ledger, 1, Op::Trim { after: ledger.outlook(u64::MAX).last_round });
        ledger.books.floor
    };
    write(&mut ledger, 1, publish());
    write(&mut ledger, 1, Op::Move(Content::Message(1), 0..10));
    write(&mut ledger, 2, Op::Expire);
    assert_eq!(floor_after_a_round(&mut ledger), 1, "the attachment lies there");
    write(&mut ledger, 1, Op::Move(Content::Attachment([7; 32]), 0..10));
    write(&mut ledger, 1, Op::Move(Content::Message(1), 0..10));
    assert_eq!(floor_after_a_round(&mut ledger), 2, "session 2 had read no further");
    write(&mut ledger, 2, Op::Expire);
    assert_eq!(floor_after_a_round(&mut ledger), 5);
    assert!(matches!(write(&mut ledger, 2, Op::Trim { after: 0 }), Applied::Done));
}

fn random_op(ledger: &Ledger, random: &mut StdRng, now: Millis) -> Op {
    let recent = ledger.books.next_receipt - random.random_range(0..6)
        ..ledger.books.next_receipt - random.random_range(0..2);
    let letter = ledger.books.next_letter.saturating_sub(random.random_range(1..4));
    let (priority, soon) = (Priority::ALL[random.random_range(0..5)], now + random.random_range(0..400));
    let mut keyed = batch(priority, soon);
    keyed.items[0].key = Some((Scope::Message, ledger.dedup.key(0, &[random.random()])));
    match random.random_range(0..16) {
        0 | 1 => Op::Publish(keyed),
        2 => publish(),
        3..6 => claim(random.random_range(1..5), random.random_range(0..5)),
        6 | 7 => settle("out", recent, End::Delivered),
        8 => settle("out", recent, End::Retry { due: soon, detail: "busy".into() }),
        9 => settle(
            "out",
            recent,
            End::Dead { fault: Fault::new(Code::DestinationRefused, "no"), attempted: true },
        ),
        10 => Op::Leave { consumer: 0, run_on: false },
        11 => Op::Expire,
        12 => Op::Replay { letter, quota: no_quota(), verdict: Verdict::Queue { priority, expires: soon } },
        13 => Op::Purge(vec![letter]),
        14 => Op::Move(Content::Message(ledger.books.next_seq - 1), 0..10),
        _ => Op::Trim { after: ledger.outlook(u64::MAX).last_round },
    }
}

#[test]
fn a_replica_that_starts_from_any_checkpoint_agrees_and_no_delivery_goes_missing() {
    for seed in 0..8 {
        let (mut random, mut ledger) = (StdRng::seed_from_u64(seed), Ledger::fresh(0));
        let (mut newcomer, mut unaccounted) = (Ledger::restore(&ledger.save()).unwrap(), 0);
        for now in (0..6000).step_by(10) {
            let (op, header) =
                (random_op(&ledger, &mut random, now), header(&ledger, random.random_range(1..4), now));
            let is_purge = matches!(op, Op::Purge(_));
            let same = apply(&mut newcomer, header, decode(&encode(&op)).unwrap());
            let effects = apply(&mut ledger, header, op).unwrap();
            assert_eq!(format!("{:?}", same.unwrap()), format!("{effects:?}"), "seed {seed} at {now}");
            unaccounted += effects.news.iter().filter(|news| matches!(news, News::Queued(_))).count();
            unaccounted -= effects.news.iter().filter(|news| matches!(news, News::Delivered { .. })).count();
            unaccounted -= usize::from(is_purge && matches!(effects.applied[0], Applied::Count(1)));
            let mut holders = BTreeMap::new();
            let (open, letters) = (ledger.books.open.keys(), ledger.books.letters.values());
            for seq in open.map(|(seq, _)| *seq).chain(letters.map(|letter| letter.seq)) {
                *holders.entry(seq).or_insert(0) += 1;
            }
            assert_eq!(holders.values().sum::<u32>() as usize, unaccounted, "seed {seed} at {now}");
            assert!(ledger.books.messages.iter().map(|(seq, message)| (*seq, message.holders)).eq(holders));
            assert!(ledger.contents().all(|(at, ..)| at >= ledger.books.floor));
            assert!(ledger.lane(&lane(0)).is_none_or(|ordered| ordered.leased <= 1));
            if random.random_ratio(1, 20) {
                assert!(
                    newcomer.save() == ledger.save()
                        && newcomer.space(1 << 30).size == ledger.space(1 << 30).size
                );
                newcomer = Ledger::restore(&ledger.save()).unwrap();
            }
        }
    }
}
