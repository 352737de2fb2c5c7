//! RelayFabric's Plugin Protocol v1: a 4-byte big-endian length, then one CBOR map whose key `t` names
//! the frame. What is written here is byte for byte what RelayFabric and its SDK write.

mod cbor;

use std::collections::BTreeMap;

use bytes::Bytes;
use cbor::{Field, Fields, Item};
use jiff::Timestamp;
use serde::Serialize;

use crate::{Attachment, Text};

pub const VERSION: u32 = 1;
pub const PREFIX_BYTES: usize = 4;
/// Without the prefix.
pub const MAX_FRAME_BYTES: usize = 16 << 20;
/// Of maps, arrays and tags within each other. The protocol's own frames reach 3.
pub const MAX_DEPTH: usize = 16;
/// Keys and values, at any depth.
pub const MAX_ITEMS: usize = 4096;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    #[error("the frame nests deeper than {MAX_DEPTH}")]
    TooDeep,
    #[error("the frame has more than {MAX_ITEMS} items")]
    TooManyItems,
    #[error("the frame is not CBOR: {0}")]
    NotCbor(String),
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("{0} must be {1}")]
    WrongType(&'static str, &'static str),
}

/// A struct that is a map on the wire, in the order given. A field with `= value` may be absent.
macro_rules! maps {
    ($($(#[$meta:meta])* $name:ident {
        $($(#[$doc:meta])* $field:ident: $type:ty $(= $absent:expr)?,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl Field for $name {
            fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
                let fields = Fields::of(item, name)?;
                Ok(Self { $($field: maps!(@read fields, $field $(, $absent)?),)* })
            }

            fn item(&self) -> Item {
                Item::map([$((stringify!($field), self.$field.item()),)*])
            }
        }
    )*};
    (@read $fields:ident, $field:ident) => { $fields.required(stringify!($field))? };
    (@read $fields:ident, $field:ident, $absent:expr) => { $fields.or(stringify!($field), $absent)? };
}

maps! {
    Hello {
        plugin: Text,
        /// The plugin's own.
        version: Text,
        protocol_version: u32,
        capabilities: Capabilities,
    }
    #[derive(Copy, Default, Serialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    Capabilities {
        text: bool = true,
        direct_messages: bool = false,
        groups: bool = false,
        attachments: bool = false,
        location: bool = false,
        reactions: bool = false,
        receipts: bool = false,
        presence: bool = false,
        max_payload: Option<u64> = None,
    }
    #[derive(Default)]
    Inbound {
        endpoint: Text,
        sender: Text,
        kind: Text,
        body: Text,
        created_at: Option<Timestamp> = None,
        attachments: Vec<Attachment> = Vec::new(),
        priority: Option<Text> = None,
    }
    DeliveryResult {
        corr: i64,
        delivered: bool,
        detail: Option<Text> = None,
    }
    Gauges {
        gauges: BTreeMap<Text, f64>,
    }
    HelloAck {
        protocol_version: u32,
        error: Option<Text> = None,
    }
    Outbound {
        /// Comes back in the result.
        corr: i64,
        endpoint: Text,
        kind: Text,
        body: Text,
        attachments: Vec<Attachment> = Vec::new(),
    }
    OutboundDirect {
        corr: i64,
        native_ref: Text,
        body: Text,
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Frame {
    // From the plugin.
    Hello(Hello),
    Inbound(Inbound),
    DeliveryResult(DeliveryResult),
    Gauges(Gauges),
    Pong,
    // To the plugin.
    HelloAck(HelloAck),
    Send(Outbound),
    SendDirect(OutboundDirect),
    Shutdown,
    Ping,
    /// Of a later version, to be skipped. This is its `t`.
    Unknown(Text),
}

impl Frame {
    /// How many bytes follow this prefix.
    pub fn length(prefix: [u8; PREFIX_BYTES]) -> Result<usize, FrameError> {
        within_limit(u32::from_be_bytes(prefix) as usize)
    }

    /// `body` is what follows the prefix. Attachments share it.
    pub fn decode(body: &Bytes) -> Result<Self, FrameError> {
        const WHOLE: &str = "the frame";
        let item = Item::parse(body)?;
        let name: Text = Fields::of(&item, WHOLE)?.required("t")?;
        Ok(match &*name {
            "hello" => Self::Hello(Field::read(&item, WHOLE)?),
            "inbound" => Self::Inbound(Field::read(&item, WHOLE)?),
            "delivery_result" => Self::DeliveryResult(Field::read(&item, WHOLE)?),
            "gauges" => Self::Gauges(Field::read(&item, WHOLE)?),
            "pong" => Self::Pong,
            "hello_ack" => Self::HelloAck(Field::read(&item, WHOLE)?),
            "send" => Self::Send(Field::read(&item, WHOLE)?),
            "send_direct" => Self::SendDirect(Field::read(&item, WHOLE)?),
            "shutdown" => Self::Shutdown,
            "ping" => Self::Ping,
            _ => Self::Unknown(name),
        })
    }

    /// With its prefix.
    pub fn encode(&self) -> Result<Bytes, FrameError> {
        let (name, fields) = match self {
            Self::Hello(hello) => ("hello", hello.item()),
            Self::Inbound(inbound) => ("inbound", inbound.item()),
            Self::DeliveryResult(result) => ("delivery_result", result.item()),
            Self::Gauges(gauges) => ("gauges", gauges.item()),
            Self::Pong => ("pong", Item::Null),
            Self::HelloAck(ack) => ("hello_ack", ack.item()),
            Self::Send(send) => ("send", send.item()),
            Self::SendDirect(send) => ("send_direct", send.item()),
            Self::Shutdown => ("shutdown", Item::Null),
            Self::Ping => ("ping", Item::Null),
            Self::Unknown(name) => (&**name, Item::Null),
        };
        let mut entries = vec![(Item::Text("t".into()), Item::Text(name.into()))];
        if let Item::Map(fields) = fields {
            entries.extend(fields);
        }
        let mut out = vec![0; PREFIX_BYTES];
        minicbor::encode(Item::Map(entries), &mut out).expect("writing to memory cannot fail");
        let length = within_limit(out.len() - PREFIX_BYTES)? as u32;
        out[..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(out.into())
    }
}

fn within_limit(length: usize) -> Result<usize, FrameError> {
    if length > MAX_FRAME_BYTES { Err(FrameError::TooLarge(length)) } else { Ok(length) }
}

impl Field for Attachment {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        let fields = Fields::of(item, name)?;
        Ok(Self {
            filename: fields.required("filename")?,
            mime: fields.required("mime")?,
            data: fields.required("data")?,
        })
    }

    fn item(&self) -> Item {
        Item::map([
            ("filename", self.filename.item()),
            ("mime", self.mime.item()),
            ("data", self.data.item()),
        ])
    }
}

impl Field for Timestamp {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        let time = if let Item::Text(text) = item { text.parse().ok() } else { None };
        time.ok_or(FrameError::WrongType(name, "an RFC 3339 time with a zone"))
    }

    fn item(&self) -> Item {
        let digits = match self.subsec_nanosecond() {
            0 => 0,
            nanoseconds if nanoseconds % 1000 == 0 => 6,
            _ => 9,
        };
        Item::Text(format!("{self:.digits$}").into())
    }
}

impl Field for BTreeMap<Text, f64> {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        let entries = Fields::of(item, name)?.0.iter();
        entries
            .map(|(key, value)| Ok((Text::read(key, "a gauge's name")?, f64::read(value, "a gauge")?)))
            .collect()
    }

    fn item(&self) -> Item {
        Item::map(self.iter().map(|(name, value)| (&**name, value.item())))
    }
}
