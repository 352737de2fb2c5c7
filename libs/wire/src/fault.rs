use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::codec::{DecodeError, Put, Reader};

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a request was refused or a delivery ended without arriving. The names are stable.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(rename_all = "SCREAMING_SNAKE_CASE"))]
        pub enum Code {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Code::$variant => $name,)*
                }
            }
        }
    };
}

codes! {
    /// The request or frame is malformed.
    BadRequest = "BAD_REQUEST",
    /// The credential is missing, wrong or withdrawn.
    Unauthenticated = "UNAUTHENTICATED",
    /// The client may not act as this address.
    Forbidden = "FORBIDDEN",
    NotFound = "NOT_FOUND",
    /// No Route takes this message anywhere.
    NoRoute = "NO_ROUTE",
    RateLimited = "RATE_LIMITED",
    QueueFull = "QUEUE_FULL",
    /// The volume, or the byte budget for attachments, has no room.
    StoreFull = "STORE_FULL",
    /// The switch is starting, stopping, unreachable or cannot write.
    Unavailable = "UNAVAILABLE",
    PayloadTooLarge = "PAYLOAD_TOO_LARGE",
    PolicyDenied = "POLICY_DENIED",
    UnsupportedCapability = "UNSUPPORTED_CAPABILITY",
    ExpressionError = "EXPRESSION_ERROR",
    HopLimit = "HOP_LIMIT",
    RetryExhausted = "RETRY_EXHAUSTED",
    /// The destination said that it will never take this message.
    DestinationRefused = "DESTINATION_REFUSED",
    TtlExpired = "TTL_EXPIRED",
    RouteConfigMissing = "ROUTE_CONFIG_MISSING",
    /// The stored message is missing or fails its checksum.
    MessageDamaged = "MESSAGE_DAMAGED",
}

impl Code {
    /// Whether a message refused for this may be accepted later, as it is.
    pub fn may_pass(self) -> bool {
        matches!(self, Self::RateLimited | Self::QueueFull | Self::StoreFull | Self::Unavailable)
    }
}

impl FromStr for Code {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let code = Self::ALL.iter().find(|code| code.as_str().eq_ignore_ascii_case(name));
        code.copied().ok_or_else(|| format!("{name:?} is not a reason code, such as RETRY_EXHAUSTED"))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Code {
    pub(crate) fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.text()?.parse().map_err(|_| DecodeError::Invalid("reason code"))
    }
}

/// A code for programs, and a sentence that names the cause. It never holds a key or a body.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{code}: {message}")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

impl Fault {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn encode(&self, out: &mut impl Put) {
        out.put_text(self.code.as_str());
        out.put_text(&self.message);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        Ok(Self::new(Code::decode(reader)?, reader.text()?))
    }
}
