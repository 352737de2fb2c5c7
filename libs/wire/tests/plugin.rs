//! Plugin frames: the bytes of RelayFabric's daemon and SDK, and nothing past the limits.
#![cfg(test)]

use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use serde_json::{Value, json};
use turnout_wire::{
    Attachment, Bytes, Text,
    plugin::{
        Capabilities, DeliveryResult, Frame, FrameError, Gauges, Hello, HelloAck, Inbound, MAX_DEPTH,
        MAX_FRAME_BYTES, MAX_ITEMS, Outbound, OutboundDirect, PREFIX_BYTES,
    },
};

fn vectors() -> Vec<Value> {
    let file: Value = serde_json::from_str(include_str!("plugin-vectors.json")).unwrap();
    file["vectors"].as_array().unwrap().clone()
}

fn bytes_of(vector: &Value) -> Bytes {
    hex::decode(vector["hex"].as_str().unwrap()).unwrap().into()
}

/// The frame that a vector describes, made without the decoder.
fn described(frame: &Value) -> Frame {
    let optional = |value: &Value| value.as_str().map(Text::from);
    let text = |name| optional(&frame[name]).unwrap();
    let (corr, version) = (frame["corr"].as_i64(), frame["protocol_version"].as_u64().map(|v| v as u32));
    let attachments = frame["attachments"].as_array().into_iter().flatten().map(|file| Attachment {
        filename: optional(&file["filename"]).unwrap(),
        mime: optional(&file["mime"]).unwrap(),
        data: hex::decode(file["data"]["$bytes"].as_str().unwrap()).unwrap().into(),
    });
    let has = |name| frame["capabilities"][name] == true;
    match &*text("t") {
        "hello" => Frame::Hello(Hello {
            plugin: text("plugin"),
            version: text("version"),
            protocol_version: version.unwrap(),
            capabilities: Capabilities {
                text: has("text"),
                direct_messages: has("direct_messages"),
                groups: has("groups"),
                attachments: has("attachments"),
                location: has("location"),
                reactions: has("reactions"),
                receipts: has("receipts"),
                presence: has("presence"),
                max_payload: frame["capabilities"]["max_payload"].as_u64(),
            },
        }),
        "inbound" => Frame::Inbound(Inbound {
            endpoint: text("endpoint"),
            sender: text("sender"),
            kind: text("kind"),
            body: text("body"),
            created_at: frame["created_at"].as_str().map(|time| time.parse().unwrap()),
            attachments: attachments.collect(),
            priority: optional(&frame["priority"]),
        }),
        "delivery_result" => Frame::DeliveryResult(DeliveryResult {
            corr: corr.unwrap(),
            delivered: frame["delivered"] == true,
            detail: optional(&frame["detail"]),
        }),
        "gauges" => {
            Frame::Gauges(Gauges { gauges: serde_json::from_value(frame["gauges"].clone()).unwrap() })
        }
        "hello_ack" => {
            Frame::HelloAck(HelloAck { protocol_version: version.unwrap(), error: optional(&frame["error"]) })
        }
        "send" => Frame::Send(Outbound {
            corr: corr.unwrap(),
            endpoint: text("endpoint"),
            kind: text("kind"),
            body: text("body"),
            attachments: attachments.collect(),
        }),
        "send_direct" => Frame::SendDirect(OutboundDirect {
            corr: corr.unwrap(),
            native_ref: text("native_ref"),
            body: text("body"),
        }),
        "pong" => Frame::Pong,
        "ping" => Frame::Ping,
        "shutdown" => Frame::Shutdown,
        other => panic!("no frame is called {other}"),
    }
}

fn decode(whole: &Bytes) -> Result<Frame, FrameError> {
    let (prefix, body) = whole.split_first_chunk().unwrap();
    assert_eq!(Frame::length(*prefix), Ok(body.len()));
    Frame::decode(&whole.slice(PREFIX_BYTES..))
}

/// CBOR in which a word that starts with `'` is text, and any other is hex.
fn decode_words(words: &str) -> Result<Frame, FrameError> {
    let bytes = words.split_whitespace().flat_map(|word| match word.strip_prefix('\'') {
        Some(text) => minicbor::to_vec(text).unwrap(),
        None => hex::decode(word).unwrap(),
    });
    Frame::decode(&bytes.collect())
}

fn inbound_with(field: &str) -> Result<Frame, FrameError> {
    decode_words(&format!("a6 {field} 't 'inbound 'endpoint 'e 'sender 's 'kind 'k 'body 'private"))
}

#[test]
fn every_vector_is_read_as_described_and_written_byte_for_byte() {
    assert_eq!(vectors().len(), 28);
    for vector in vectors() {
        let (frame, bytes) = (described(&vector["frame"]), bytes_of(&vector));
        assert_eq!(decode(&bytes).as_ref(), Ok(&frame), "{}", vector["name"]);
        if vector["decode_only"] != true {
            assert_eq!(frame.encode(), Ok(bytes), "{}", vector["name"]);
        }
    }
}

#[test]
fn what_other_encoders_write_is_understood() {
    let Ok(Frame::Hello(hello)) = decode_words(
        "bf 't 'hello 'plugin 7f 'de 'mo ff 'version '1 'protocol_version 1801 'capabilities a0 ff",
    ) else {
        panic!("indefinite lengths or empty capabilities were refused");
    };
    assert_eq!(
        (&*hello.plugin, hello.capabilities),
        ("demo", Capabilities { text: true, ..Default::default() })
    );

    let short = decode_words("a2 't 'gauges 'gauges a3 'half f94740 'single fa3fc00000 'whole 3846");
    let gauges = serde_json::from_value(json!({"half": 7.25, "single": 1.5, "whole": -71.0})).unwrap();
    assert_eq!(short, Ok(Frame::Gauges(Gauges { gauges })));

    for data in ["426869", "'hi", "82 1868 1869", "5f 4168 4169 ff"] {
        let frame = inbound_with(&format!("'attachments 81 a3 'filename 'f 'mime 'm 'data {data}"));
        assert!(
            matches!(frame, Ok(Frame::Inbound(inbound)) if inbound.attachments[0].data == "hi"),
            "{data}"
        );
    }
    assert!(matches!(inbound_with("'body 426869"), Ok(Frame::Inbound(inbound)) if inbound.body == "hi"));
    assert!(
        matches!(inbound_with("01 c1 82 f0 f7"), Ok(Frame::Inbound(_))),
        "an unknown key was not ignored"
    );
    assert_eq!(decode_words("a2 't 'reaction 'body 01"), Ok(Frame::Unknown("reaction".into())));
}

#[test]
fn an_error_names_the_field_and_quotes_nothing() {
    let time = "created_at must be an RFC 3339 time with a zone";
    let cases = [
        (inbound_with("'attachments f6"), "attachments must be an array"),
        (inbound_with("'attachments 81 a1 'filename 'f"), "mime is missing"),
        (inbound_with("'priority 01"), "priority must be UTF-8 text"),
        (inbound_with("'body 41ff"), "body must be UTF-8 text"),
        (inbound_with("'created_at 1a69559000"), time),
        (inbound_with("'created_at '2026-01-01T00:00:00"), time),
        (inbound_with("'created_at c0 '2026-01-01T00:00:00Z"), time),
        (decode_words("a3 't 'delivery_result 'corr 'private 'delivered f5"), "corr must be an int64"),
        (
            decode_words("a3 't 'delivery_result 'corr 1b8000000000000000 'delivered f5"),
            "corr must be an int64",
        ),
        (decode_words("a1 't 'inbound"), "endpoint is missing"),
        (decode_words("a0"), "t is missing"),
        (decode_words("'private"), "the frame must be a map"),
        (decode_words("a1 't 'pong 00"), "the frame is not CBOR: more follows the first item"),
    ];
    for (decoded, expected) in cases {
        assert_eq!(decoded.unwrap_err().to_string(), expected);
    }
}

#[test]
fn length_depth_and_item_count_are_taken_at_their_limits_and_refused_past_them() {
    let prefix = |length: usize| (length as u32).to_be_bytes();
    assert_eq!(Frame::length(prefix(MAX_FRAME_BYTES)), Ok(MAX_FRAME_BYTES));
    assert_eq!(Frame::length(prefix(MAX_FRAME_BYTES + 1)), Err(FrameError::TooLarge(MAX_FRAME_BYTES + 1)));
    let huge = Inbound { body: "x".repeat(MAX_FRAME_BYTES).into(), ..Inbound::default() };
    assert!(matches!(Frame::Inbound(huge).encode(), Err(FrameError::TooLarge(_))));

    let pong_with = |value: String| decode_words(&format!("a2 't 'pong 'more {value}"));
    for opening in ["81", "c1", "a100"] {
        assert_eq!(pong_with(opening.repeat(MAX_DEPTH - 1) + "00"), Ok(Frame::Pong));
        assert_eq!(pong_with(opening.repeat(MAX_DEPTH) + "00"), Err(FrameError::TooDeep));
    }
    assert_eq!(pong_with("9f".repeat(100_000)), Err(FrameError::TooDeep));

    let zeros = |count| pong_with(format!("9f{}ff", "00".repeat(count)));
    assert_eq!(
        (zeros(MAX_ITEMS - 5), zeros(MAX_ITEMS - 4)),
        (Ok(Frame::Pong), Err(FrameError::TooManyItems))
    );
    for claim in ["9b", "bb", "5b", "7b"] {
        assert!(matches!(pong_with(format!("{claim}ffffffffffffffff00")), Err(FrameError::NotCbor(_))));
    }
}

fn text() -> impl Strategy<Value = Text> {
    any::<String>().prop_map(Text::from)
}

fn attachments() -> impl Strategy<Value = Vec<Attachment>> {
    let file = (text(), text(), any::<Vec<u8>>());
    vec(file.prop_map(|(filename, mime, data)| Attachment { filename, mime, data: data.into() }), 0..3)
}

fn frame() -> impl Strategy<Value = Frame> {
    let time =
        any::<i64>().prop_map(|nanoseconds| jiff::Timestamp::from_nanosecond(nanoseconds.into()).unwrap());
    prop_oneof![
        (text(), text(), text(), text(), option::of(time), attachments(), option::of(text())).prop_map(
            |(endpoint, sender, kind, body, created_at, attachments, priority)| {
                Frame::Inbound(Inbound { endpoint, sender, kind, body, created_at, attachments, priority })
            }
        ),
        (any::<i64>(), text(), text(), text(), attachments()).prop_map(
            |(corr, endpoint, kind, body, attachments)| {
                Frame::Send(Outbound { corr, endpoint, kind, body, attachments })
            }
        ),
        (any::<i64>(), any::<bool>(), option::of(text())).prop_map(|(corr, delivered, detail)| {
            Frame::DeliveryResult(DeliveryResult { corr, delivered, detail })
        }),
        btree_map(text(), -1e300..1e300, 0..40).prop_map(|gauges| Frame::Gauges(Gauges { gauges })),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_written_is_read_back(frame in frame()) {
        prop_assert_eq!(decode(&frame.encode().unwrap()), Ok(frame));
    }

    #[test]
    fn no_part_of_a_frame_passes_for_a_whole_one(frame in frame(), end: Index) {
        let body = frame.encode().unwrap().slice(PREFIX_BYTES..);
        prop_assert!(Frame::decode(&body.slice(..end.index(body.len()))).is_err());
    }

    #[test]
    fn a_damaged_frame_is_refused_or_is_one_that_can_be_written(
        vector in select(vectors()),
        damage in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut body = bytes_of(&vector)[PREFIX_BYTES..].to_vec();
        damage.into_iter().for_each(|(place, byte)| *place.get_mut(&mut body) = byte);
        if let Ok(frame) = Frame::decode(&body.into()) {
            let written = frame.encode().unwrap();
            prop_assert_eq!(decode(&written).unwrap().encode(), Ok(written));
        }
    }
}
