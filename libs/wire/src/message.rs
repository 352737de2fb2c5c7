use std::{fmt, str::FromStr, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Code, Fault, Text,
    codec::{DecodeError, Put, Reader},
};

/// The lesser goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Priority {
    Emergency,
    High,
    #[default]
    Normal,
    Bulk,
    Background,
}

impl Priority {
    pub const ALL: [Self; 5] = [Self::Emergency, Self::High, Self::Normal, Self::Bulk, Self::Background];

    pub fn rank(self) -> u8 {
        self as u8
    }

    pub fn from_rank(rank: u8) -> Option<Self> {
        Self::ALL.get(usize::from(rank)).copied()
    }

    #[inline]
    pub fn as_str(self) -> &'static str {
        ["emergency", "high", "normal", "bulk", "background"][self as usize]
    }
}

impl FromStr for Priority {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let priority = Self::ALL.into_iter().find(|priority| priority.as_str() == name);
        priority.ok_or_else(|| format!("{name:?} is not emergency, high, normal, bulk or background"))
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Attachment {
    pub filename: Text,
    pub mime: Text,
    pub data: Bytes,
}

/// What a publisher sends. Empty text means "not given".
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    /// Given by the first switch that accepts the message, and kept across links.
    pub id: Option<Uuid>,
    /// The publisher's own id. A second message with this key from the same source is a duplicate.
    pub key: Text,
    pub kind: Text,
    pub sender: Text,
    pub content_type: Text,
    pub priority: Priority,
    /// On a publish, a limit below the Route's. On a delivery, what is left. Whole milliseconds.
    pub ttl: Option<Duration>,
    /// How many switches the message has left.
    pub hops: u8,
    /// When the source says it was made, in nanoseconds since the Unix epoch.
    pub created_at: Option<i64>,
    pub headers: Vec<(Text, Text)>,
    pub attachments: Vec<Attachment>,
    pub body: Bytes,
}

// One bit for each optional field, which follow in this order. The most used bits fit one byte.
const ID: u64 = 1;
const KEY: u64 = 1 << 1;
const KIND: u64 = 1 << 2;
const CONTENT_TYPE: u64 = 1 << 3;
const PRIORITY: u64 = 1 << 4;
const TTL: u64 = 1 << 5;
const HOPS: u64 = 1 << 6;
const SENDER: u64 = 1 << 7;
const CREATED_AT: u64 = 1 << 8;
const HEADERS: u64 = 1 << 9;
const ATTACHMENTS: u64 = 1 << 10;

impl Message {
    pub const MAX_HEADERS: usize = 64;
    pub const MAX_ATTACHMENTS: usize = 64;
    /// For all of a message's text fields together: key, kind, sender, headers, attachment names.
    pub const MAX_METADATA_BYTES: usize = 32 * 1024;

    #[inline]
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    pub fn header(&self, name: &str) -> Option<&Text> {
        self.headers.iter().find(|(candidate, _)| candidate == name).map(|(_, value)| value)
    }

    /// The body and all attachments, in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.body.len() + self.attachments.iter().map(|attachment| attachment.data.len()).sum::<usize>()
    }

    #[inline]
    pub fn metadata_size(&self) -> usize {
        let fields = self.key.len() + self.kind.len() + self.sender.len() + self.content_type.len();
        let headers: usize = self.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        let names: usize = self.attachments.iter().map(|file| file.filename.len() + file.mime.len()).sum();
        fields + headers + names
    }

    /// Refuses a message past the fixed limits, or larger than `max_size`.
    #[inline]
    pub fn check(&self, max_size: usize) -> Result<(), Fault> {
        let measures = [
            (self.size(), max_size, "bytes of body and attachments"),
            (self.metadata_size(), Self::MAX_METADATA_BYTES, "bytes of headers and names"),
            (self.headers.len(), Self::MAX_HEADERS, "headers"),
            (self.attachments.len(), Self::MAX_ATTACHMENTS, "attachments"),
        ];
        match measures.into_iter().find(|(found, limit, _)| found > limit) {
            None => Ok(()),
            Some((found, limit, what)) => Err(Fault::new(
                Code::PayloadTooLarge,
                format!("{found} {what} are over the limit of {limit}"),
            )),
        }
    }

    pub fn encode(&self, out: &mut impl Put) {
        let bit = |bit, present: bool| if present { bit } else { 0 };
        let fields = bit(ID, self.id.is_some())
            | bit(KEY, !self.key.is_empty())
            | bit(KIND, !self.kind.is_empty())
            | bit(CONTENT_TYPE, !self.content_type.is_empty())
            | bit(PRIORITY, self.priority != Priority::Normal)
            | bit(TTL, self.ttl.is_some())
            | bit(HOPS, self.hops != 0)
            | bit(SENDER, !self.sender.is_empty())
            | bit(CREATED_AT, self.created_at.is_some())
            | bit(HEADERS, !self.headers.is_empty())
            | bit(ATTACHMENTS, !self.attachments.is_empty());
        out.put_number(fields);
        if let Some(id) = self.id {
            out.put_slice(id.as_bytes());
        }
        for text in [&self.key, &self.kind, &self.content_type] {
            if !text.is_empty() {
                out.put_text(text);
            }
        }
        if fields & PRIORITY != 0 {
            out.put_u8(self.priority.rank());
        }
        if let Some(ttl) = self.ttl {
            out.put_number(ttl.as_millis().try_into().unwrap_or(u64::MAX));
        }
        if fields & HOPS != 0 {
            out.put_u8(self.hops);
        }
        if fields & SENDER != 0 {
            out.put_text(&self.sender);
        }
        if let Some(created_at) = self.created_at {
            out.put_i64(created_at);
        }
        if fields & HEADERS != 0 {
            out.put_number(self.headers.len() as u64);
            for (name, value) in &self.headers {
                out.put_text(name);
                out.put_text(value);
            }
        }
        if fields & ATTACHMENTS != 0 {
            out.put_number(self.attachments.len() as u64);
            for attachment in &self.attachments {
                out.put_text(&attachment.filename);
                out.put_text(&attachment.mime);
                out.put_sized(&attachment.data);
            }
        }
        out.put_sized(&self.body);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        let mut message = Self::default();
        message.fill(reader).map(|()| message)
    }

    /// Decodes into a default message that is already where it will stay, which saves moving it.
    #[inline]
    pub fn fill(&mut self, reader: &mut Reader) -> Result<(), DecodeError> {
        let fields: u64 = reader.number()?;
        if fields >= ATTACHMENTS << 1 {
            return Err(DecodeError::Invalid("set of message fields"));
        }
        let has = |field| fields & field != 0;
        if has(ID) {
            self.id = Some(reader.uuid()?);
        }
        for (field, text) in
            [(KEY, &mut self.key), (KIND, &mut self.kind), (CONTENT_TYPE, &mut self.content_type)]
        {
            if has(field) {
                *text = reader.text()?;
            }
        }
        if has(PRIORITY) {
            self.priority = Priority::from_rank(reader.byte()?).ok_or(DecodeError::Invalid("priority"))?;
        }
        if has(TTL) {
            self.ttl = Some(Duration::from_millis(reader.number()?));
        }
        if has(HOPS) {
            self.hops = reader.byte()?;
        }
        if has(SENDER) {
            self.sender = reader.text()?;
        }
        if has(CREATED_AT) {
            self.created_at = Some(i64::from_be_bytes(reader.array()?));
        }
        if has(HEADERS | ATTACHMENTS) {
            self.fill_parts(fields, reader)?;
        }
        self.body = reader.bytes()?;
        Ok(())
    }

    fn fill_parts(&mut self, fields: u64, reader: &mut Reader) -> Result<(), DecodeError> {
        if fields & HEADERS != 0 {
            for _ in 0..reader.count("headers", Self::MAX_HEADERS)? {
                self.headers.push((reader.text()?, reader.text()?));
            }
        }
        if fields & ATTACHMENTS != 0 {
            for _ in 0..reader.count("attachments", Self::MAX_ATTACHMENTS)? {
                self.attachments.push(Attachment {
                    filename: reader.text()?,
                    mime: reader.text()?,
                    data: reader.bytes()?,
                });
            }
        }
        Ok(())
    }
}
