//! Frames and the handshake, against vectors recorded from the EDRI library and against each other.
#![cfg(test)]

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::Value;
use turnout_wire::{
    Bytes, BytesMut, Code, Fault, Uuid,
    frame::{Frame, FrameError, FrameType, HEADER_BYTES, Header, Opener, Version},
    handshake::{Channel, Client, ClientHello, HandshakeError, MAX_HELLO_BYTES, Server, Session},
};

const KEY: &[u8] = b"0123456789abcdef0123456789abcdef";
const LINK: Channel = Channel { version: Version::Link, tls_binding: None };

fn vectors() -> [(Version, Value); 2] {
    let all: Value = serde_json::from_str(include_str!("edri-vectors.json")).unwrap();
    [(Version::Edri1, all["v1"].clone()), (Version::Edri2, all["v2"].clone())]
}

fn unhex(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn split_hello(channel: Channel, wire: &[u8]) -> (Header, Bytes) {
    let (header, payload) = wire.split_first_chunk().unwrap();
    (channel.header(*header).unwrap(), Bytes::copy_from_slice(payload))
}

fn open(opener: &mut Opener, wire: &[u8]) -> Result<Frame, FrameError> {
    let (header, payload) = wire.split_first_chunk().unwrap();
    opener.open(&opener.header(*header)?, Bytes::copy_from_slice(payload))
}

struct Shaken {
    hellos: [BytesMut; 3],
    key_index: usize,
    client: Session,
    server: Session,
}

fn shake(server: &Server, keys: &[impl AsRef<[u8]>], client: Client) -> Option<Shaken> {
    let (channel, router, first) = (server.channel, client.router, server.hello());
    let (header, payload) = split_hello(channel, &first);
    let (second, answered) = client.answer(&header, payload).unwrap();
    let (header, payload) = split_hello(channel, &second);
    let hello = ClientHello::parse(header, payload).unwrap();
    let (key_index, proven) = server.identify(&hello, keys.iter().enumerate())?;
    assert_eq!(proven.router, router);
    let (header, payload) = split_hello(channel, &proven.accept);
    let client = answered.finish(&header, payload).unwrap();
    Some(Shaken { hellos: [first, second, proven.accept], key_index, client, server: proven.session })
}

fn shake_recorded(version: Version, exchange: &Value) -> Shaken {
    let channel = Channel { version, tls_binding: None };
    let keys: Vec<_> = exchange["switch_keys"].as_array().unwrap().iter().map(unhex).collect();
    let server = Server { channel, nonce: unhex(&exchange["server_nonce"]).try_into().unwrap() };
    let client = Client {
        channel,
        nonce: unhex(&exchange["client_nonce"]).try_into().unwrap(),
        router: Uuid::from_slice(&unhex(&exchange["router_id"])).unwrap(),
        key: &unhex(&exchange["psk"]),
    };
    shake(&server, &keys, client).unwrap()
}

fn client(channel: Channel, key: &[u8]) -> Client<'_> {
    Client { channel, nonce: [2; 32], router: Uuid::from_u128(7), key }
}

fn shake_link(server: Channel, dialler: Channel, key: &[u8]) -> Option<Shaken> {
    shake(&Server { channel: server, nonce: [1; 32] }, &[KEY], client(dialler, key))
}

fn under_tls(binding: u8) -> Channel {
    Channel { tls_binding: Some([binding; 32]), ..LINK }
}

fn sealed(session: &mut Session, payload: &[u8]) -> BytesMut {
    let mut wire = BytesMut::new();
    session.sealer.seal(FrameType::Publish, Uuid::nil(), &mut wire, |out| out.extend_from_slice(payload));
    wire
}

#[test]
fn every_recorded_frame_is_written_and_read_byte_for_byte() {
    let mut checked = 0;
    for (version, vectors) in vectors() {
        for exchange in vectors["exchanges"].as_array().unwrap() {
            let Shaken { hellos, key_index, mut client, mut server } = shake_recorded(version, exchange);
            assert_eq!(exchange["key_index"], key_index);
            let frames = exchange["frames"].as_array().unwrap();
            for (hello, recorded) in hellos.iter().zip(frames) {
                assert_eq!(recorded["wire"], hex::encode(hello));
            }
            for recorded in &frames[3..] {
                let up = recorded["direction"] == "c2s";
                let (from, to) = if up { (&mut client, &mut server) } else { (&mut server, &mut client) };
                let frame = Frame {
                    kind: FrameType::from_code(recorded["type"].as_u64().unwrap() as u8, version).unwrap(),
                    target: Uuid::from_slice(&unhex(&recorded["target"])).unwrap(),
                    payload: unhex(&recorded["payload"]).into(),
                };
                let mut wire = BytesMut::new();
                from.sealer
                    .seal(frame.kind, frame.target, &mut wire, |out| out.extend_from_slice(&frame.payload));
                assert_eq!(recorded["wire"], hex::encode(&wire));
                assert_eq!(open(&mut to.opener, &wire), Ok(frame));
            }
            checked += frames.len();
        }
    }
    assert_eq!(checked, 3 * 8 + 3 * 10);
}

#[test]
fn every_recorded_first_frame_gets_the_library_s_verdict() {
    for (version, vectors) in vectors() {
        let cases = vectors["first_frame_cases"].as_array().unwrap();
        assert_eq!(cases.len(), 9);
        for case in cases {
            let mut opener = shake_recorded(version, &vectors["exchanges"][0]).server.opener;
            opener.set_limit(64 << 20);
            let verdict = match open(&mut opener, &unhex(&case["wire"])) {
                Ok(_) => "accepted",
                Err(FrameError::Version { .. } | FrameError::UnknownType { .. }) => "BAD_VERSION",
                Err(FrameError::TooLarge { .. }) => "TOO_LARGE",
                Err(FrameError::Mac) => "BAD_MAC",
                Err(FrameError::Sequence { .. }) => "BAD_SEQ",
            };
            assert_eq!(case["result"], verdict, "{version}: {}", case["name"]);
        }
    }
}

#[test]
fn a_client_with_another_key_is_not_identified() {
    assert!(shake_link(LINK, LINK, KEY).is_some());
    assert!(shake_link(LINK, LINK, b"another key").is_none());
}

#[test]
fn a_proof_holds_only_in_the_tls_session_it_was_made_for() {
    assert!(shake_link(under_tls(1), under_tls(1), KEY).is_some());
    assert!(shake_link(under_tls(1), under_tls(2), KEY).is_none());
    assert!(shake_link(LINK, under_tls(1), KEY).is_none());
}

#[test]
fn a_recorded_hello_is_useless_on_another_connection() {
    let [_, hello, accept] = shake_link(LINK, LINK, KEY).unwrap().hellos;
    let server = Server { channel: LINK, nonce: [9; 32] };
    let (header, payload) = split_hello(LINK, &hello);
    assert!(server.identify(&ClientHello::parse(header, payload).unwrap(), [((), KEY)]).is_none());

    let (header, payload) = split_hello(LINK, &server.hello());
    let (_, answered) = client(LINK, KEY).answer(&header, payload).unwrap();
    let (header, payload) = split_hello(LINK, &accept);
    assert_eq!(answered.finish(&header, payload).err(), Some(HandshakeError::Unproven));
}

#[test]
fn under_tls_frames_have_no_mac_but_keep_their_order() {
    let mut shaken = shake_link(under_tls(1), under_tls(1), KEY).unwrap();
    let wire = sealed(&mut shaken.client, b"body");
    assert_eq!(wire[32..HEADER_BYTES], [0; 16]);
    assert_eq!(open(&mut shaken.server.opener, &wire).unwrap().payload, "body");
    assert_eq!(open(&mut shaken.server.opener, &wire), Err(FrameError::Sequence { expected: 2, found: 1 }));
}

#[test]
fn a_long_hello_is_refused_by_its_header() {
    let wire = sealed(&mut shake_link(LINK, LINK, KEY).unwrap().client, &[0; MAX_HELLO_BYTES + 1]);
    assert!(matches!(LINK.header(*wire.first_chunk().unwrap()), Err(FrameError::TooLarge { .. })));
}

#[test]
fn only_a_link_server_says_why_it_refuses() {
    let fault = Fault::new(Code::Unauthenticated, "TLS is required");
    let (header, payload) = split_hello(LINK, &LINK.refusal(&fault));
    assert_eq!(
        client(LINK, KEY).answer(&header, payload).err(),
        Some(HandshakeError::Refused(fault.clone()))
    );
    assert!(Channel { version: Version::Edri2, ..LINK }.refusal(&fault).is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_flipped_bit_is_noticed(payload in prop::collection::vec(any::<u8>(), 0..64), bit: prop::sample::Index) {
        let mut shaken = shake_link(LINK, LINK, KEY).unwrap();
        let mut wire = sealed(&mut shaken.client, &payload);
        let bit = bit.index(wire.len() * 8);
        wire[bit / 8] ^= 1 << (bit % 8);
        prop_assert!(open(&mut shaken.server.opener, &wire).is_err());
    }

    #[test]
    fn a_made_up_hello_proves_nothing(payload in prop::collection::vec(any::<u8>(), 60..68), mac: [u8; 16]) {
        let mut wire = shake_link(LINK, LINK, KEY).unwrap().hellos[1].split_to(32);
        wire[15] = payload.len() as u8;
        wire.extend(mac.iter().chain(&payload));
        let (header, payload) = split_hello(LINK, &wire);
        let server = Server { channel: LINK, nonce: [1; 32] };
        match ClientHello::parse(header, payload) {
            Ok(hello) => prop_assert!(server.identify(&hello, [((), KEY)]).is_none()),
            Err(_) => prop_assert_ne!(header.length(), 64),
        }
    }
}
