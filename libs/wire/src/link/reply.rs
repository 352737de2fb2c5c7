use std::time::Duration;

use bytes::{BufMut, BytesMut};

use super::{Load, Payload, deliveries, duration, flag, put_duration};
use crate::{
    Delivery, Fault, Outcome,
    codec::{DecodeError, Put, Reader},
    frame::{Frame, FrameType},
};

/// The limits that a switch's configuration sets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Welcome {
    /// As [`crate::Message::size`] counts. A larger message is refused.
    pub max_message: usize,
    /// A longer payload ends the connection.
    pub max_frame: usize,
    /// Each end sends something this often, and takes three silent intervals for a dead peer.
    pub heartbeat: Duration,
}

impl Welcome {
    pub fn new(max_message: usize, heartbeat: Duration) -> Self {
        Self { max_message, max_frame: Load::max_frame(max_message), heartbeat }
    }
}

/// From the switch to a client.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    /// Answers `Open`, and comes again when the limits change.
    Welcome(Welcome),
    Heartbeat,
    /// One for each message of the batch, in order.
    Outcomes {
        seq: u64,
        outcomes: Vec<Outcome>,
    },
    Subscribed {
        subscription: u32,
    },
    /// The last word on a subscription. With a fault, the switch refused or ended it.
    Unsubscribed {
        subscription: u32,
        fault: Option<Fault>,
    },
    Deliveries {
        subscription: u32,
        deliveries: Vec<Delivery>,
    },
    Settled {
        confirm: u64,
    },
    /// The switch closes the connection after this.
    Error(Fault),
}

impl Payload for Reply {
    fn kind(&self) -> FrameType {
        match self {
            Self::Welcome(_) => FrameType::Welcome,
            Self::Heartbeat => FrameType::Heartbeat,
            Self::Outcomes { .. } => FrameType::Outcomes,
            Self::Subscribed { .. } => FrameType::Subscribed,
            Self::Unsubscribed { .. } => FrameType::Unsubscribed,
            Self::Deliveries { .. } => FrameType::Deliveries,
            Self::Settled { .. } => FrameType::Settled,
            Self::Error(_) => FrameType::Error,
        }
    }

    fn encode(&self, out: &mut BytesMut) {
        match self {
            Self::Welcome(welcome) => {
                out.put_number(welcome.max_message as u64);
                out.put_number(welcome.max_frame as u64);
                put_duration(out, welcome.heartbeat);
            }
            Self::Heartbeat => {}
            Self::Outcomes { seq, outcomes } => {
                out.put_number(*seq);
                Outcome::encode_all(outcomes, out);
            }
            Self::Subscribed { subscription } => out.put_number((*subscription).into()),
            Self::Unsubscribed { subscription, fault } => {
                out.put_number((*subscription).into());
                out.put_u8(fault.is_some().into());
                fault.iter().for_each(|fault| fault.encode(out));
            }
            Self::Deliveries { subscription, deliveries } => {
                out.put_number((*subscription).into());
                deliveries::encode(deliveries, out);
            }
            Self::Settled { confirm } => out.put_number(*confirm),
            Self::Error(fault) => fault.encode(out),
        }
    }

    fn decode(frame: &Frame) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(&frame.payload);
        let reply = match frame.kind {
            FrameType::Welcome => Self::Welcome(Welcome {
                max_message: reader.number()?,
                max_frame: reader.number()?,
                heartbeat: duration(&mut reader)?,
            }),
            FrameType::Heartbeat => Self::Heartbeat,
            FrameType::Outcomes => Self::Outcomes {
                seq: reader.number()?,
                outcomes: Outcome::decode_all(&mut reader, Load::MAX_MESSAGES)?,
            },
            FrameType::Subscribed => Self::Subscribed { subscription: reader.number()? },
            FrameType::Unsubscribed => Self::Unsubscribed {
                subscription: reader.number()?,
                fault: flag(&mut reader, "fault flag")?.then(|| Fault::decode(&mut reader)).transpose()?,
            },
            FrameType::Deliveries => Self::Deliveries {
                subscription: reader.number()?,
                deliveries: deliveries::decode(&mut reader)?,
            },
            FrameType::Settled => Self::Settled { confirm: reader.number()? },
            FrameType::Error => Self::Error(Fault::decode(&mut reader)?),
            _ => return Err(DecodeError::Invalid("frame type for a switch")),
        };
        reader.finish().map(|()| reply)
    }
}
