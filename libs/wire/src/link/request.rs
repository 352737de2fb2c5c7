use std::time::Duration;

use bytes::{BufMut, BytesMut};

use super::{Load, MAX_DETAIL_BYTES, MAX_UNANSWERED, Payload, Receipts, duration, flag, put_duration};
use crate::{
    Address, Credit, Message, Settlement,
    codec::{DecodeError, Put, Reader},
    frame::{Frame, FrameType},
};

/// What is at the dialling end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Peer {
    #[default]
    Application,
    /// Another switch, whose hop counts and `emergency` priority are subject to the rules for links.
    Switch,
    /// A sidecar, for the EDRI router whose id is the producer id. After `Welcome`, both ends send the
    /// frames of EDRI version 2.
    Router,
}

/// A batch from one source. The switch answers a resend of `seq` as it answered the first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Publish {
    pub seq: u64,
    /// No batch before this one will be sent again, so the switch may forget its answers to them.
    pub oldest_unanswered: u64,
    pub source: Address,
    pub messages: Vec<Message>,
}

/// From a client to the switch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    /// The first frame after the handshake.
    Open(Peer),
    Heartbeat,
    Publish(Publish),
    /// The client chooses the number. Nothing is delivered until it grants credit.
    Subscribe {
        subscription: u32,
        destination: Address,
        lease: Duration,
    },
    Unsubscribe {
        subscription: u32,
    },
    /// Adds to what is left of earlier grants.
    Credit {
        subscription: u32,
        credit: Credit,
    },
    /// With `confirm`, the switch echoes that number once this and all earlier settlements are on disk.
    Settle {
        receipts: Receipts,
        settlement: Settlement,
        confirm: Option<u64>,
    },
}

impl Payload for Request {
    fn kind(&self) -> FrameType {
        match self {
            Self::Open(_) => FrameType::Open,
            Self::Heartbeat => FrameType::Heartbeat,
            Self::Publish(_) => FrameType::Publish,
            Self::Subscribe { .. } => FrameType::Subscribe,
            Self::Unsubscribe { .. } => FrameType::Unsubscribe,
            Self::Credit { .. } => FrameType::Credit,
            Self::Settle { .. } => FrameType::Settle,
        }
    }

    fn encode(&self, out: &mut BytesMut) {
        match self {
            Self::Open(peer) => out.put_u8(*peer as u8),
            Self::Heartbeat => {}
            Self::Publish(publish) => publish.encode(out),
            Self::Subscribe { subscription, destination, lease } => {
                out.put_number((*subscription).into());
                out.put_text(destination.as_str());
                put_duration(out, *lease);
            }
            Self::Unsubscribe { subscription } => out.put_number((*subscription).into()),
            Self::Credit { subscription, credit } => {
                out.put_number((*subscription).into());
                out.put_number(credit.messages.into());
                out.put_number(credit.bytes);
            }
            Self::Settle { receipts, settlement, confirm } => {
                receipts.encode(out);
                encode_settlement(settlement, out);
                out.put_u8(confirm.is_some().into());
                confirm.iter().for_each(|token| out.put_number(*token));
            }
        }
    }

    fn decode(frame: &Frame) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(&frame.payload);
        let request = match frame.kind {
            FrameType::Open => Self::Open(match reader.byte()? {
                0 => Peer::Application,
                1 => Peer::Switch,
                2 => Peer::Router,
                _ => return Err(DecodeError::Invalid("kind of peer")),
            }),
            FrameType::Heartbeat => Self::Heartbeat,
            FrameType::Publish => Self::Publish(Publish::decode(&mut reader)?),
            FrameType::Subscribe => Self::Subscribe {
                subscription: reader.number()?,
                destination: reader.address()?,
                lease: duration(&mut reader)?,
            },
            FrameType::Unsubscribe => Self::Unsubscribe { subscription: reader.number()? },
            FrameType::Credit => Self::Credit {
                subscription: reader.number()?,
                credit: Credit { messages: reader.number()?, bytes: reader.number()? },
            },
            FrameType::Settle => Self::Settle {
                receipts: Receipts::decode(&mut reader)?,
                settlement: decode_settlement(&mut reader)?,
                confirm: flag(&mut reader, "confirmation flag")?.then(|| reader.number()).transpose()?,
            },
            _ => return Err(DecodeError::Invalid("frame type for a client")),
        };
        reader.finish().map(|()| request)
    }
}

impl Publish {
    /// The payload of a [`FrameType::Publish`] frame, for a sender that keeps the batch to resend.
    pub fn encode(&self, out: &mut BytesMut) {
        out.put_number(self.seq);
        out.put_number(self.oldest_unanswered);
        out.put_text(self.source.as_str());
        out.put_number(self.messages.len() as u64);
        out.reserve(Load::of_all(&self.messages).bytes);
        self.messages.iter().for_each(|message| message.encode(out));
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        let (seq, oldest_unanswered): (u64, u64) = (reader.number()?, reader.number()?);
        // The switch keeps an answer for each batch in between, and stores the numbers signed.
        if seq > i64::MAX as u64 || seq.checked_sub(oldest_unanswered).is_none_or(|gap| gap >= MAX_UNANSWERED)
        {
            return Err(DecodeError::Invalid("batch number: it is too far from the oldest unanswered one"));
        }
        let (source, count) = (reader.address()?, reader.count("messages", Load::MAX_MESSAGES)?);
        let (mut messages, mut load) = (Vec::with_capacity(count), Load::default());
        for _ in 0..count {
            let message = messages.push_mut(Message::default());
            message.fill(reader)?;
            load.admit(message)?;
        }
        Ok(Self { seq, oldest_unanswered, source, messages })
    }
}

const DELIVERED: u8 = 0;
const FAILED: u8 = 1;
const REJECTED: u8 = 2;
const RELEASED: u8 = 3;

fn encode_settlement(settlement: &Settlement, out: &mut BytesMut) {
    let put_detail =
        |out: &mut BytesMut, text: &str| out.put_text(&text[..text.floor_char_boundary(MAX_DETAIL_BYTES)]);
    match settlement {
        Settlement::Delivered => out.put_u8(DELIVERED),
        Settlement::Failed { detail, after } => {
            out.put_u8(FAILED);
            put_detail(out, detail);
            put_duration(out, *after);
        }
        Settlement::Rejected { detail } => {
            out.put_u8(REJECTED);
            put_detail(out, detail);
        }
        Settlement::Released => out.put_u8(RELEASED),
    }
}

fn decode_settlement(reader: &mut Reader) -> Result<Settlement, DecodeError> {
    let detail = |reader: &mut Reader| match reader.text()? {
        text if text.len() <= MAX_DETAIL_BYTES => Ok(text.to_string()),
        text => Err(DecodeError::TooMany {
            what: "bytes of detail",
            count: text.len() as u64,
            limit: MAX_DETAIL_BYTES,
        }),
    };
    match reader.byte()? {
        DELIVERED => Ok(Settlement::Delivered),
        FAILED => Ok(Settlement::Failed { detail: detail(reader)?, after: duration(reader)? }),
        REJECTED => Ok(Settlement::Rejected { detail: detail(reader)? }),
        RELEASED => Ok(Settlement::Released),
        _ => Err(DecodeError::Invalid("settlement")),
    }
}
