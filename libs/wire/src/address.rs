use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Text;

/// `protocol:endpoint`, split at the first colon. Comparison is exact and case-sensitive.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Text", into = "Text")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = String))]
pub struct Address(Text);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("{0:?} is not an address: write protocol:endpoint, such as app:shop")]
    Shape(String),
    #[error("the address {0:?} holds a control character")]
    ControlCharacter(String),
    #[error("an address of {0} bytes is over the limit of {max}", max = Address::MAX_BYTES)]
    TooLong(usize),
}

impl Address {
    pub const MAX_BYTES: usize = 1024;

    pub fn new(protocol: &str, endpoint: &str) -> Result<Self, AddressError> {
        let address = Self::try_from(Text::from(format!("{protocol}:{endpoint}")))?;
        if address.protocol() == protocol {
            Ok(address)
        } else {
            Err(AddressError::Shape(address.to_string()))
        }
    }

    #[inline]
    pub fn protocol(&self) -> &str {
        self.0.split_once(':').map_or("", |(protocol, _)| protocol)
    }

    pub fn endpoint(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, endpoint)| endpoint)
    }

    #[inline]
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<Text> for Address {
    type Error = AddressError;

    fn try_from(text: Text) -> Result<Self, AddressError> {
        if text.len() > Self::MAX_BYTES {
            return Err(AddressError::TooLong(text.len()));
        }
        if text.chars().any(char::is_control) {
            return Err(AddressError::ControlCharacter(text.to_string()));
        }
        match text.split_once(':') {
            Some((protocol, endpoint)) if !protocol.is_empty() && !endpoint.is_empty() => Ok(Self(text)),
            _ => Err(AddressError::Shape(text.to_string())),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Text::from(text).try_into()
    }
}

impl From<Address> for Text {
    fn from(address: Address) -> Text {
        address.0
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_refused_or_is_its_two_halves(text in "(?s).{0,8}:?[a:/*\n\u{85}é]{0,4}") {
            let has_halves = text.find(':').is_some_and(|colon| colon > 0 && colon + 1 < text.len());
            let parsed = text.parse::<Address>();
            prop_assert_eq!(parsed.is_ok(), has_halves && !text.contains(char::is_control));
            if let Ok(address) = parsed {
                prop_assert_eq!(address.as_str(), text);
                prop_assert_eq!(Address::new(address.protocol(), address.endpoint()), Ok(address));
            }
        }
    }

    #[test]
    fn only_the_first_colon_separates() {
        let address: Address = "signal:group:wardens".parse().unwrap();
        assert_eq!((address.protocol(), address.endpoint()), ("signal", "group:wardens"));
        assert!(Address::new("signal:group", "wardens").is_err());
    }

    #[test]
    fn empty_halves_control_characters_and_excess_are_refused() {
        for text in ["shop", ":shop", "app:", "", "app:a\nb", &format!("app:{}", "x".repeat(1021))] {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }
}
