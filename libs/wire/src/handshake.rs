//! Three frames in which both ends prove that they hold the same key, and agree on session keys.
//!
//! | Frame | The server calls | The client calls |
//! | --- | --- | --- |
//! | `HelloServer` | [`Server::hello`] | |
//! | `HelloClient` | | [`Client::answer`] |
//! | `HelloAccept` | [`Server::identify`] | [`Answered::finish`] |
//!
//! Each frame's header goes through [`Channel::header`] before its payload is read.

use bytes::{BufMut, Bytes, BytesMut};
use uuid::Uuid;

use crate::{
    Fault,
    codec::{DecodeError, Reader},
    frame::{FrameError, FrameType, HEADER_BYTES, Header, MacKey, Opener, Sealer, Version},
};

/// What both ends use when neither has a key. It is public, so it is for loopback only.
pub const DEVELOPMENT_KEY: &[u8] = b"edri-development-no-authentication";
/// The longest payload taken from a peer that has not authenticated.
pub const MAX_HELLO_BYTES: usize = 256;
/// The label of the TLS exporter that gives [`Channel::tls_binding`].
pub const TLS_EXPORTER_LABEL: &[u8] = b"EXPORTER-turnout-link";

const CLIENT_PROOF: &[u8] = b"edri-c";
const SERVER_PROOF: &[u8] = b"edri-s";

/// Fresh and unpredictable for each connection.
pub type Nonce = [u8; 32];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("a {found:?} frame came in place of {expected:?}")]
    Unexpected { expected: FrameType, found: FrameType },
    #[error("a malformed hello: {0}")]
    Malformed(#[from] DecodeError),
    #[error("the server did not prove that it holds the key")]
    Unproven,
    /// Only the link protocol says why, and what it says is not authenticated.
    #[error("{}", .0.message.escape_debug())]
    Refused(Fault),
}

/// What the handshake runs over.
#[derive(Debug, Clone, Copy)]
pub struct Channel {
    pub version: Version,
    /// Keying material exported from the TLS session. The proofs cover it, so they hold in that
    /// session alone, and frames then need no MAC of their own.
    pub tls_binding: Option<[u8; 32]>,
}

impl Channel {
    pub fn header(&self, bytes: [u8; HEADER_BYTES]) -> Result<Header, FrameError> {
        self.opener(0, None).header(bytes)
    }

    /// What a link server sends in place of either of its hellos. EDRI's has only silence.
    pub fn refusal(&self, fault: &Fault) -> BytesMut {
        let mut out = BytesMut::new();
        if self.version == Version::Link {
            self.sealer(0, None).seal(FrameType::Error, Uuid::nil(), &mut out, |out| fault.encode(out));
        }
        out
    }

    fn sealer(&self, seq: u64, key: Option<MacKey>) -> Sealer {
        Sealer { version: self.version, seq, key }
    }

    fn opener(&self, seq: u64, key: Option<MacKey>) -> Opener {
        Opener { version: self.version, seq, key, limit: MAX_HELLO_BYTES }
    }

    fn seal(&self, kind: FrameType, seq: u64, key: Option<&MacKey>, parts: &[&[u8]]) -> BytesMut {
        let mut out = BytesMut::new();
        let payload = |out: &mut BytesMut| parts.iter().for_each(|part| out.put_slice(part));
        self.sealer(seq, key.cloned()).seal(kind, Uuid::nil(), &mut out, payload);
        out
    }

    /// The one field of a hello from the server.
    fn open<const N: usize>(
        &self,
        expected: FrameType,
        mut opener: Opener,
        header: &Header,
        payload: Bytes,
    ) -> Result<[u8; N], HandshakeError> {
        let mut reader = Reader::new(&payload);
        if header.kind() == FrameType::Error && self.version == Version::Link {
            return Err(HandshakeError::Refused(Fault::decode(&mut reader)?));
        }
        expect(expected, header)?;
        opener.open(header, payload.clone())?;
        let field = reader.array()?;
        reader.finish()?;
        Ok(field)
    }
}

fn expect(expected: FrameType, header: &Header) -> Result<(), HandshakeError> {
    let found = header.kind();
    if found == expected { Ok(()) } else { Err(HandshakeError::Unexpected { expected, found }) }
}

/// One end's state for the frames that follow the handshake.
pub struct Session {
    pub sealer: Sealer,
    pub opener: Opener,
}

/// All that the proofs and session keys are made from.
struct Transcript {
    channel: Channel,
    key: MacKey,
    server_nonce: Nonce,
    client_nonce: Nonce,
    router: Uuid,
}

impl Transcript {
    fn proof_input(&self, label: &[u8]) -> Vec<u8> {
        let (version, binding) = ([self.channel.version as u8], self.channel.tls_binding.unwrap_or_default());
        [label, &version, &self.server_nonce, &self.client_nonce, self.router.as_bytes(), &binding].concat()
    }

    fn prove(&self, label: &[u8]) -> [u8; 16] {
        let mac = self.key.sign(&[&self.proof_input(label)]);
        std::array::from_fn(|index| mac[index])
    }

    fn is_proven(&self, label: &[u8], proof: &[u8; 16]) -> bool {
        self.key.verify(&[&self.proof_input(label)], proof)
    }

    fn session_key(&self, direction: &[u8]) -> Option<MacKey> {
        let derive = || MacKey::new(&self.key.sign(&[&self.server_nonce, &self.client_nonce, direction]));
        self.channel.tls_binding.is_none().then(derive)
    }

    /// Each direction counts on from its hellos.
    fn session(&self, (sent, sending): (u64, &[u8]), (received, receiving): (u64, &[u8])) -> Session {
        Session {
            sealer: self.channel.sealer(sent, self.session_key(sending)),
            opener: self.channel.opener(received, self.session_key(receiving)),
        }
    }
}

const UP: (u64, &[u8]) = (1, b"c2s");
const DOWN: (u64, &[u8]) = (2, b"s2c");

pub struct Server {
    pub channel: Channel,
    pub nonce: Nonce,
}

/// A well-formed `HelloClient`, whose claims are not yet checked.
pub struct ClientHello {
    header: Header,
    payload: Bytes,
    router: Uuid,
    nonce: Nonce,
    proof: [u8; 16],
}

impl ClientHello {
    pub fn parse(header: Header, payload: Bytes) -> Result<Self, HandshakeError> {
        expect(FrameType::HelloClient, &header)?;
        let mut reader = Reader::new(&payload);
        let (router, nonce, proof) = (reader.uuid()?, reader.array()?, reader.array()?);
        reader.finish()?;
        Ok(Self { header, payload, router, nonce, proof })
    }
}

/// A client that proved its key. The server may still refuse it, by not sending `accept`.
pub struct Proven {
    /// EDRI's router id; the link protocol's producer id.
    pub router: Uuid,
    pub accept: BytesMut,
    pub session: Session,
}

impl Server {
    pub fn hello(&self) -> BytesMut {
        self.channel.seal(FrameType::HelloServer, 0, None, &[&self.nonce])
    }

    /// Tries each key in turn, and returns the owner of the first that the client holds.
    pub fn identify<Owner>(
        &self,
        hello: &ClientHello,
        keys: impl IntoIterator<Item = (Owner, impl AsRef<[u8]>)>,
    ) -> Option<(Owner, Proven)> {
        keys.into_iter().find_map(|(owner, key)| Some((owner, self.try_key(hello, key.as_ref())?)))
    }

    fn try_key(&self, hello: &ClientHello, key: &[u8]) -> Option<Proven> {
        let (channel, key, router) = (self.channel, MacKey::new(key), hello.router);
        channel.opener(0, Some(key.clone())).open(&hello.header, hello.payload.clone()).ok()?;
        let transcript =
            Transcript { channel, key, server_nonce: self.nonce, client_nonce: hello.nonce, router };
        transcript.is_proven(CLIENT_PROOF, &hello.proof).then(|| {
            let proof = transcript.prove(SERVER_PROOF);
            let accept = channel.seal(FrameType::HelloAccept, 1, Some(&transcript.key), &[&proof]);
            Proven { router, accept, session: transcript.session(DOWN, UP) }
        })
    }
}

pub struct Client<'a> {
    pub channel: Channel,
    pub nonce: Nonce,
    pub router: Uuid,
    pub key: &'a [u8],
}

/// A client that waits for the server's proof.
pub struct Answered(Transcript);

impl Client<'_> {
    /// Takes the `HelloServer`, and returns the `HelloClient` to send.
    pub fn answer(self, header: &Header, payload: Bytes) -> Result<(BytesMut, Answered), HandshakeError> {
        let Self { channel, nonce, router, key } = self;
        let server_nonce = channel.open(FrameType::HelloServer, channel.opener(0, None), header, payload)?;
        let transcript =
            Transcript { channel, key: MacKey::new(key), server_nonce, client_nonce: nonce, router };
        let parts: [&[u8]; 3] = [router.as_bytes(), &nonce, &transcript.prove(CLIENT_PROOF)];
        Ok((channel.seal(FrameType::HelloClient, 0, Some(&transcript.key), &parts), Answered(transcript)))
    }
}

impl Answered {
    /// Takes the `HelloAccept`.
    pub fn finish(self, header: &Header, payload: Bytes) -> Result<Session, HandshakeError> {
        let Transcript { channel, key, .. } = &self.0;
        let proof =
            channel.open(FrameType::HelloAccept, channel.opener(1, Some(key.clone())), header, payload)?;
        if self.0.is_proven(SERVER_PROOF, &proof) {
            Ok(self.0.session(UP, DOWN))
        } else {
            Err(HandshakeError::Unproven)
        }
    }
}
