use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Address, Code, Fault, Text,
    codec::{DecodeError, Put, Reader},
};

/// The switch's answer to one published message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// On disk, with `deliveries` queued. `refused` lists the destinations that will not get it.
    Accepted { id: Uuid, deliveries: u32, refused: Vec<Refusal> },
    /// Accepted earlier, under this id.
    Duplicate { id: Uuid },
    /// Nothing was stored.
    Refused(Fault),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Refusal {
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub route: Text,
    pub destination: Address,
    pub code: Code,
}

const ACCEPTED: u8 = 0;
const DUPLICATE: u8 = 1;
const REFUSED: u8 = 2;

impl Outcome {
    /// Writes a batch's outcomes as spans, since they mostly differ only by ids that count up.
    pub fn encode_all(outcomes: &[Self], out: &mut impl Put) {
        for span in outcomes.chunk_by(|earlier, later| earlier.successor() == *later) {
            out.put_number(span.len() as u64);
            span[0].encode(out);
        }
    }

    /// Reads to the end, refusing more than `limit` outcomes.
    pub fn decode_all(reader: &mut Reader, limit: usize) -> Result<Vec<Self>, DecodeError> {
        let mut outcomes = Vec::new();
        while !reader.is_empty() {
            let count = reader.count("outcomes", limit - outcomes.len())?;
            let first = Self::decode(reader)?;
            outcomes.reserve(count);
            outcomes.extend(std::iter::successors(Some(first), |last| Some(last.successor())).take(count));
        }
        Ok(outcomes)
    }

    #[inline]
    fn successor(&self) -> Self {
        let mut next = self.clone();
        if let Self::Accepted { id, .. } | Self::Duplicate { id } = &mut next {
            *id = Uuid::from_u128(id.as_u128().wrapping_add(1));
        }
        next
    }

    fn encode(&self, out: &mut impl Put) {
        match self {
            Self::Accepted { id, deliveries, refused } => {
                out.put_u8(ACCEPTED);
                out.put_slice(id.as_bytes());
                out.put_number(u64::from(*deliveries));
                out.put_number(refused.len() as u64);
                for refusal in refused {
                    out.put_text(&refusal.route);
                    out.put_text(refusal.destination.as_str());
                    out.put_text(refusal.code.as_str());
                }
            }
            Self::Duplicate { id } => {
                out.put_u8(DUPLICATE);
                out.put_slice(id.as_bytes());
            }
            Self::Refused(fault) => {
                out.put_u8(REFUSED);
                fault.encode(out);
            }
        }
    }

    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        match reader.byte()? {
            ACCEPTED => Ok(Self::Accepted {
                id: reader.uuid()?,
                deliveries: reader.number()?,
                refused: (0..reader.number::<u32>()?)
                    .map(|_| {
                        let (route, destination) = (reader.text()?, reader.address()?);
                        Ok(Refusal { route, destination, code: Code::decode(reader)? })
                    })
                    .collect::<Result<_, DecodeError>>()?,
            }),
            DUPLICATE => Ok(Self::Duplicate { id: reader.uuid()? }),
            REFUSED => Fault::decode(reader).map(Self::Refused),
            _ => Err(DecodeError::Invalid("outcome")),
        }
    }
}
