//! The headers of a delivery's request, and their Standard Webhooks signature.

use anyhow::{Context, ensure};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use sha2::Sha256;
use turnout_model::Config;
use turnout_wire::Delivery;

use crate::http::{cloudevents, fields};

/// Signs with every key, so that a receiver can move from one to the next.
#[derive(Default)]
pub struct Signer(Vec<Hmac<Sha256>>);

impl Signer {
    /// The least that Standard Webhooks allows.
    const MIN_KEY_BYTES: usize = 24;

    pub fn new(keys: &str) -> anyhow::Result<Self> {
        let advice = "signingKey in the Secret is not whsec_ and the base64 of 24 or more bytes";
        let keys = keys.split_whitespace().map(|key| {
            let encoded = key.strip_prefix("whsec_").unwrap_or(key).trim_end_matches('=');
            // The decoder's own error would quote a piece of the key.
            let key = STANDARD_NO_PAD.decode(encoded).ok().filter(|key| key.len() >= Self::MIN_KEY_BYTES);
            key.and_then(|key| Hmac::new_from_slice(&key).ok()).context(advice)
        });
        let keys = keys.collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(!keys.is_empty(), advice);
        Ok(Self(keys))
    }

    fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> Option<String> {
        let signatures = self.0.iter().map(|key| {
            let mac = key.clone().chain_update(format!("{id}.{timestamp}.")).chain_update(body);
            format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes()))
        });
        signatures.reduce(|all, next| format!("{all} {next}"))
    }
}

/// Servers trim values, and disagree on what bytes outside ASCII mean.
fn can_carry(name: &str, value: &str) -> bool {
    HeaderName::try_from(name).is_ok()
        && value.trim() == value
        && value.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

/// `now` is in seconds since the Unix epoch. The error is why no attempt can succeed.
pub fn headers(delivery: &Delivery, config: &Config, signer: &Signer, now: i64) -> Result<HeaderMap, String> {
    let message = &delivery.message;
    let (attributes, own_headers) = cloudevents::to_binary(message);
    let mut fields = fields::describe(delivery, config);
    fields.extend(own_headers.into_iter().map(|(name, value)| {
        (format!("{}{}", fields::HEADER_PREFIX, name.to_ascii_lowercase()).into(), value.to_string())
    }));
    fields::escape_unless(&mut fields, can_carry);

    let id = message.id.unwrap_or_default().to_string();
    let standard = [
        ("webhook-signature", signer.sign(&id, now, &message.body)),
        ("webhook-id", Some(id)),
        ("webhook-timestamp", Some(now.to_string())),
        (CONTENT_TYPE.as_str(), Some(message.content_type.to_string()).filter(|given| !given.is_empty())),
        // An empty body would otherwise go without, which some servers refuse.
        (CONTENT_LENGTH.as_str(), Some(message.body.len().to_string())),
    ];
    let standard = standard.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let fields = fields.iter_mut().map(|(name, value)| (&**name, std::mem::take(value)));
    let header = |(name, value): (&str, String)| {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        header.ok_or_else(|| format!("HTTP cannot carry this message's {name:.60}"))
    };
    standard.chain(attributes).chain(fields).map(header).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example that the Standard Webhooks libraries are tested with.
    #[test]
    fn the_signature_is_that_of_standard_webhooks() {
        let signer = Signer::new("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").unwrap();
        let signature = signer.sign("msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, br#"{"test": 2432232314}"#);
        assert_eq!(signature.unwrap(), "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }

    #[test]
    fn a_key_that_is_empty_short_or_not_base64_is_refused_without_being_quoted() {
        for key in ["", "whsec_", "whsec_c2hvcnQ=", "whsec_not*base64*not*base64*not*base64*"] {
            let error = format!("{:#}", Signer::new(key).err().unwrap());
            assert!(error.starts_with("signingKey in the Secret") && !error.contains('*'), "{error}");
        }
    }
}
