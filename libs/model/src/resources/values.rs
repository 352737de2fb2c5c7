//! Values that have a spelling of their own: durations, sizes and addresses.

use std::{borrow::Cow, fmt, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;
use turnout_wire::Address;

macro_rules! inline_schema {
    ($type:ident, $schema:tt) => {
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}
pub(super) use inline_schema;

/// A duration such as `90s` or `1h30m`: whole milliseconds, above zero and at most ten years.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    /// Keeps every sum of a time and a span far from overflow.
    pub const MAX: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub const fn hours(hours: u64) -> Self {
        Self::seconds(hours * 3600)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = humantime::parse_duration(text)
            .map_err(|_| format!("{text:?} is not a duration, such as 30s, 10m or 1h30m"))?;
        if (Duration::from_millis(1)..=Self::MAX).contains(&duration) {
            Ok(Self(Duration::new(duration.as_secs(), duration.subsec_millis() * 1_000_000)))
        } else {
            Err(format!("{text:?} is not between 1ms and ten years"))
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.0.as_millis();
        let mut units = [(3_600_000, "h"), (60_000, "m"), (1000, "s")].into_iter();
        let (size, unit) = units.find(|(size, _)| millis.is_multiple_of(*size)).unwrap_or((1, "ms"));
        write!(f, "{}{unit}", millis / size)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse().map_err(D::Error::custom),
            other => Err(D::Error::custom(format!("{other} is not a duration, such as 30s, 10m or 1h30m"))),
        }
    }
}

inline_schema!(Span, {
    "type": "string",
    "maxLength": 32,
    "pattern": r"^([0-9]+(\.[0-9]+)?(ms|s|m|h|d|w) ?)+$",
});

/// A number of bytes: `4096`, `500k` or `64Mi`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl ByteSize {
    pub const fn mebibytes(count: u64) -> Self {
        Self(count << 20)
    }

    pub fn as_usize(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }

    fn in_binary_unit(self) -> Option<(u64, &'static str)> {
        let mut units = [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")].into_iter();
        let (shift, unit) = units.find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift)?;
        Some((self.0 >> shift, unit))
    }
}

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = parse_size::parse_size(text).map(Self);
        size.map_err(|_| format!("{text:?} is not a size in bytes, such as 4096 or 64Mi"))
    }
}

/// Also a valid Kubernetes quantity.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, unit) = self.in_binary_unit().unwrap_or((self.0, ""));
        write!(f, "{count}{unit}")
    }
}

impl Serialize for ByteSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.in_binary_unit() {
            Some(_) => serializer.collect_str(self),
            None => serializer.serialize_u64(self.0),
        }
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse().map_err(D::Error::custom),
            other => other.as_u64().map(Self).ok_or_else(|| {
                D::Error::custom(format!("{other} is not a size in bytes, such as 4096 or 64Mi"))
            }),
        }
    }
}

inline_schema!(ByteSize, {
    "x-kubernetes-int-or-string": true,
    "minimum": 0,
    "maxLength": 32,
    "pattern": r"^[0-9]+(\.[0-9]+)?(k|[KMGT]i?)?$",
});

/// An address, written `protocol:endpoint` or `{protocol, endpoint}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct AddressSpec(pub Address);

impl std::ops::Deref for AddressSpec {
    type Target = Address;

    fn deref(&self) -> &Address {
        &self.0
    }
}

impl FromStr for AddressSpec {
    type Err = turnout_wire::AddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl<'de> Deserialize<'de> for AddressSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Halves {
            protocol: String,
            endpoint: String,
        }

        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse().map_err(D::Error::custom),
            halves @ Value::Object(_) => {
                let Halves { protocol, endpoint } = Halves::deserialize(halves).map_err(|error| {
                    D::Error::custom(format!(
                        "{error}; an address is also written \"app:shop\", with no space"
                    ))
                })?;
                Address::new(&protocol, &endpoint).map(Self).map_err(D::Error::custom)
            }
            other => Err(D::Error::custom(format!("{other} is not an address, such as app:shop"))),
        }
    }
}

inline_schema!(AddressSpec, { "x-kubernetes-preserve-unknown-fields": true });

pub(super) const ANY_PROTOCOL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
pub(super) const EXACT_ENDPOINT: &str = "[^*]+";
pub(super) const ENDPOINT_OR_WILDCARD: &str = r"([^*]+|([^*]*/)?\*)";

/// A structural schema cannot say "string or object". With no type, each check applies to the one it fits.
pub(super) fn address_schema(protocol: &str, endpoint: &str) -> Schema {
    json_schema!({
        "x-kubernetes-preserve-unknown-fields": true,
        "maxLength": Address::MAX_BYTES,
        "pattern": format!("^{protocol}:{endpoint}$"),
        "required": ["protocol", "endpoint"],
        "maxProperties": 2,
    })
}

pub(super) fn priority_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "string", "enum": turnout_wire::Priority::ALL })
}
