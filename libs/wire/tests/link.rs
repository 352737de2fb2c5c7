//! The link messages: what is written is read back, and nothing else gets past the limits.
#![cfg(test)]

use std::{fmt::Debug, time::Duration};

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use turnout_wire::{
    Address, Attachment, Bytes, BytesMut, Code, Credit, Delivery, Fault, Message, Outcome, Priority, Refusal,
    Settlement, Text, Uuid,
    codec::DecodeError,
    frame::{Frame, FrameType, Version},
    link::{
        Load, MAX_DETAIL_BYTES, MAX_UNANSWERED, Payload, Peer, Publish, Receipts, Reply, Request, Welcome,
    },
};

fn text() -> impl Strategy<Value = Text> {
    select(&["", "a", "order", "klíč\n"][..]).prop_map(Text::from)
}

fn address() -> impl Strategy<Value = Address> {
    select(&["app:a", "app:b/c", "mqtt:x:y"][..]).prop_map(|text| text.parse().unwrap())
}

fn bytes() -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..200).prop_map(Bytes::from)
}

fn duration() -> impl Strategy<Value = Duration> {
    any::<u64>().prop_map(Duration::from_millis)
}

/// Often consecutive, and often at the end of the range.
fn receipt() -> impl Strategy<Value = u64> {
    (0..4_u64).prop_map(|number| number.wrapping_sub(2))
}

fn fault() -> impl Strategy<Value = Fault> {
    (select(Code::ALL), text()).prop_map(|(code, message)| Fault::new(code, message))
}

prop_compose! {
    fn message()(
        (key, kind, sender, content_type) in (text(), text(), text(), text()),
        id in option::of(any::<u128>().prop_map(Uuid::from_u128)),
        priority in select(&Priority::ALL[..]),
        ttl in option::of(duration()),
        hops: u8,
        created_at: Option<i64>,
        headers in vec((text(), text()), 0..3),
        files in vec((text(), text(), bytes()), 0..3),
        body in bytes(),
    ) -> Message {
        let attachments = files.into_iter().map(|(filename, mime, data)| Attachment { filename, mime, data }).collect();
        Message { id, key, kind, sender, content_type, priority, ttl, hops, created_at, headers, attachments, body }
    }
}

prop_compose! {
    fn delivery()(
        receipt in receipt(), source in address(), route in text(), destination in address(),
        attempt in 1..3_u32, message in message(),
    ) -> Delivery {
        Delivery { receipt, source, route, destination, attempt, message }
    }
}

fn outcome() -> impl Strategy<Value = Outcome> {
    let id = || (0..3_u128).prop_map(Uuid::from_u128);
    let refusal = (text(), address(), select(Code::ALL)).prop_map(|(route, destination, code)| Refusal {
        route,
        destination,
        code,
    });
    prop_oneof![
        (id(), 1..3_u32, vec(refusal, 0..2)).prop_map(|(id, deliveries, refused)| Outcome::Accepted {
            id,
            deliveries,
            refused
        }),
        id().prop_map(|id| Outcome::Duplicate { id }),
        fault().prop_map(Outcome::Refused),
    ]
}

fn request() -> impl Strategy<Value = Request> {
    let settlement = prop_oneof![
        Just(Settlement::Delivered),
        Just(Settlement::Released),
        (text(), duration())
            .prop_map(|(detail, after)| Settlement::Failed { detail: detail.to_string(), after }),
        text().prop_map(|detail| Settlement::Rejected { detail: detail.to_string() }),
    ];
    prop_oneof![
        select(vec![Request::Open(Peer::Application), Request::Open(Peer::Switch), Request::Heartbeat]),
        (0..1_u64 << 62, 0..MAX_UNANSWERED, address(), vec(message(), 0..4)).prop_map(
            |(oldest, gap, source, messages)| {
                Request::Publish(Publish { seq: oldest + gap, oldest_unanswered: oldest, source, messages })
            }
        ),
        (any::<u32>(), address(), duration()).prop_map(|(subscription, destination, lease)| {
            Request::Subscribe { subscription, destination, lease }
        }),
        any::<u32>().prop_map(|subscription| Request::Unsubscribe { subscription }),
        any::<(u32, u32, u64)>().prop_map(|(subscription, messages, bytes)| {
            Request::Credit { subscription, credit: Credit { messages, bytes } }
        }),
        (vec(receipt(), 0..9), settlement, any::<Option<u64>>()).prop_map(
            |(receipts, settlement, confirm)| {
                Request::Settle { receipts: receipts.into_iter().collect(), settlement, confirm }
            }
        ),
    ]
}

fn reply() -> impl Strategy<Value = Reply> {
    prop_oneof![
        (any::<usize>(), duration())
            .prop_map(|(size, heartbeat)| Reply::Welcome(Welcome::new(size, heartbeat))),
        Just(Reply::Heartbeat),
        (any::<u64>(), vec(outcome(), 0..9)).prop_map(|(seq, outcomes)| Reply::Outcomes { seq, outcomes }),
        any::<u32>().prop_map(|subscription| Reply::Subscribed { subscription }),
        (any::<u32>(), option::of(fault()))
            .prop_map(|(subscription, fault)| Reply::Unsubscribed { subscription, fault }),
        (any::<u32>(), vec(delivery(), 0..6))
            .prop_map(|(subscription, deliveries)| Reply::Deliveries { subscription, deliveries }),
        any::<u64>().prop_map(|confirm| Reply::Settled { confirm }),
        fault().prop_map(Reply::Error),
    ]
}

fn framed(payload: &impl Payload) -> Frame {
    let mut out = BytesMut::new();
    payload.encode(&mut out);
    Frame { kind: payload.kind(), target: Uuid::nil(), payload: out.freeze() }
}

/// Whatever the decoder makes of a frame must be a value that the encoder can write again.
fn assert_refused_or_stable<P: Payload + PartialEq + Debug>(frame: &Frame) {
    if let Ok(decoded) = P::decode(frame) {
        assert_eq!(P::decode(&framed(&decoded)), Ok(decoded));
    }
}

fn damaged(mut frame: Frame, place: Index, byte: u8) -> Frame {
    let mut payload = frame.payload.to_vec();
    match place.index(payload.len() + 1) {
        end if end == payload.len() => payload.push(byte),
        place => payload[place] = byte,
    }
    frame.payload = payload.into();
    frame
}

fn publish(seq: u64, oldest_unanswered: u64, messages: Vec<Message>) -> Frame {
    framed(&Request::Publish(Publish { seq, oldest_unanswered, source: "app:a".parse().unwrap(), messages }))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_written_is_read_back(request in request(), reply in reply()) {
        prop_assert_eq!(Request::decode(&framed(&request)), Ok(request));
        prop_assert_eq!(Reply::decode(&framed(&reply)), Ok(reply));
    }

    #[test]
    fn a_request_that_is_cut_short_is_refused(request in request(), length: Index) {
        let mut frame = framed(&request);
        prop_assume!(!frame.payload.is_empty());
        frame.payload.truncate(length.index(frame.payload.len()));
        prop_assert!(Request::decode(&frame).is_err());
    }

    #[test]
    fn damage_never_confuses_a_decoder(request in request(), reply in reply(), place: Index, byte: u8) {
        assert_refused_or_stable::<Request>(&damaged(framed(&request), place, byte));
        assert_refused_or_stable::<Reply>(&damaged(framed(&reply), place, byte));
    }

    #[test]
    fn noise_never_confuses_a_decoder(payload in vec(prop_oneof![0..4_u8, any::<u8>()], 0..24)) {
        for kind in (0..=u8::MAX).filter_map(|code| FrameType::from_code(code, Version::Link)) {
            let frame = Frame { kind, target: Uuid::nil(), payload: payload.clone().into() };
            assert_refused_or_stable::<Request>(&frame);
            assert_refused_or_stable::<Reply>(&frame);
        }
    }

    #[test]
    fn a_load_is_never_below_the_encoded_size(delivery in delivery()) {
        let mut encoded = Vec::new();
        delivery.message.encode(&mut encoded);
        prop_assert!(encoded.len() <= Load::of(&delivery.message).bytes);
        let load = Load::of_delivery(&delivery);
        let frame = framed(&Reply::Deliveries { subscription: 0, deliveries: vec![delivery] });
        prop_assert!(frame.payload.len() <= load.bytes);
    }

    #[test]
    fn splitting_keeps_order_and_overfills_a_frame_only_with_a_lone_item(sizes in vec(0..Load::BATCH_BYTES * 3 / 2, 0..12)) {
        let runs = Load::split(sizes.clone(), |&bytes| Load { messages: 1, parts: 0, bytes });
        prop_assert!(runs.iter().all(|(run, load)| load.bytes == run.iter().sum::<usize>() && (load.fits_a_frame() || run.len() == 1)));
        prop_assert_eq!(runs.into_iter().flat_map(|(run, _)| run).collect::<Vec<_>>(), sizes);
    }
}

#[test]
fn a_decoded_body_shares_the_frame_s_buffer() {
    let frame = publish(0, 0, vec![Message::new("hello")]);
    let Ok(Request::Publish(batch)) = Request::decode(&frame) else { panic!("not a publish") };
    assert!(frame.payload.as_ptr_range().contains(&batch.messages[0].body.as_ptr()));
}

#[test]
fn a_run_of_like_deliveries_costs_three_bytes_each() {
    let length = |count| {
        let like = |receipt| Delivery {
            receipt,
            source: "app:shop".parse().unwrap(),
            route: "orders".into(),
            destination: "app:billing".parse().unwrap(),
            attempt: 1,
            message: Message::default(),
        };
        framed(&Reply::Deliveries { subscription: 1, deliveries: (0..count).map(like).collect() })
            .payload
            .len()
    };
    assert_eq!(length(101) - length(1), 300);
}

#[test]
fn a_few_bytes_cannot_ask_for_much_memory_or_work() {
    let wordy = Message { headers: vec![Default::default(); Message::MAX_HEADERS], ..Message::default() };
    let receipts = (0..=Receipts::MAX as u64).collect();
    for frame in [
        publish(0, 0, vec![Message::default(); Load::MAX_MESSAGES + 1]),
        publish(0, 0, vec![wordy; Load::MAX_PARTS / Message::MAX_HEADERS + 1]),
        framed(&Request::Settle { receipts, settlement: Settlement::Delivered, confirm: None }),
    ] {
        assert!(matches!(Request::decode(&frame), Err(DecodeError::TooMany { .. })));
    }
}

#[test]
fn a_batch_number_stays_near_the_oldest_unanswered() {
    assert!(Request::decode(&publish(MAX_UNANSWERED, 1, vec![])).is_ok());
    for (seq, oldest) in [(MAX_UNANSWERED, 0), (0, 1), (u64::MAX, u64::MAX)] {
        assert!(Request::decode(&publish(seq, oldest, vec![])).is_err());
    }
}

#[test]
fn a_long_detail_is_cut_at_a_character() {
    let settle = |count| Request::Settle {
        receipts: Receipts::default(),
        settlement: Settlement::Rejected { detail: "€".repeat(count) },
        confirm: None,
    };
    assert_eq!(Request::decode(&framed(&settle(5000))), Ok(settle(MAX_DETAIL_BYTES / 3)));
}
