#![no_main]

use std::fmt::Debug;

use bytes::{Bytes, BytesMut};
use turnout_wire::{
    Uuid,
    frame::{Frame, FrameType, Version},
    link::{Payload, Reply, Request},
};

fn is_refused_or_survives_a_round_trip<P: Payload + PartialEq + Debug>(frame: &Frame) {
    let Ok(decoded) = P::decode(frame) else { return };
    let mut payload = BytesMut::new();
    decoded.encode(&mut payload);
    assert_eq!(P::decode(&Frame { payload: payload.freeze(), ..frame.clone() }), Ok(decoded));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((code, payload)) = input.split_first() else { return };
    let Some(kind) = FrameType::from_code(*code, Version::Link) else { return };
    let frame = Frame { kind, target: Uuid::nil(), payload: Bytes::copy_from_slice(payload) };
    is_refused_or_survives_a_round_trip::<Request>(&frame);
    is_refused_or_survives_a_round_trip::<Reply>(&frame);
});
