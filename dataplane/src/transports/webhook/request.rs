//! The headers of a delivery's request, and their Standard Webhooks signature.

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use sha2::Sha256;
use turnout_model::Config;
use turnout_wire::Delivery;

use crate::http::{cloudevents, fields};

pub struct Signer(Vec<Hmac<Sha256>>);

impl Signer {
    pub fn new(keys: &[Vec<u8>]) -> Self {
        Self(
            keys.iter()
                .map(|key| Hmac::new_from_slice(key).expect("HMAC takes a key of any length"))
                .collect(),
        )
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
        let signer = Signer::new(&[STANDARD.decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").unwrap()]);
        let signature = signer.sign("msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, br#"{"test": 2432232314}"#);
        assert_eq!(signature.unwrap(), "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }
}
