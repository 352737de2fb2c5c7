//! What a peer with no key can send to either end of a handshake.
#![no_main]

use bytes::Bytes;
use turnout_wire::{
    Uuid,
    frame::Version,
    handshake::{Channel, Client, ClientHello, Server},
};

const KEY: &[u8] = b"a key that the input cannot know";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((header, rest)) = input.split_first_chunk() else { return };
    for version in [Version::Edri1, Version::Edri2, Version::Link] {
        let channel = Channel { version, tls_binding: None };
        let Ok(header) = channel.header(*header) else { continue };
        let Some(payload) = rest.get(..header.length()).map(Bytes::copy_from_slice) else { continue };
        if let Ok(hello) = ClientHello::parse(header, payload.clone()) {
            assert!(Server { channel, nonce: [1; 32] }.identify(&hello, [((), KEY)]).is_none());
        }
        let client = Client { channel, nonce: [2; 32], router: Uuid::nil(), key: KEY };
        if let Ok((_, answered)) = client.answer(&header, payload.clone()) {
            assert!(answered.finish(&header, payload).is_err());
        }
    }
});
