//! What an answer means for the delivery, and how much of it is kept.

use std::time::{Duration, SystemTime};

use reqwest::{StatusCode, Url};
use turnout_wire::Settlement;

const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(24);

/// For any status but 2xx. `text` is the start of the body, with no secret in it.
pub fn refusal(status: StatusCode, retry_after: Option<&str>, text: &str, now: SystemTime) -> Settlement {
    let text = if status.is_redirection() { "redirects are not followed" } else { text };
    let detail = if text.is_empty() { format!("HTTP {status}") } else { format!("HTTP {status}: {text}") };
    if status.is_server_error()
        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
    {
        let after = retry_after.and_then(|value| wait_until(value, now)).unwrap_or_default();
        Settlement::Failed { detail, after: after.min(LONGEST_RETRY_AFTER) }
    } else {
        Settlement::Rejected { detail }
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn wait_until(retry_after: &str, now: SystemTime) -> Option<Duration> {
    match retry_after.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(retry_after).ok()?.duration_since(now).ok(),
    }
}

/// Takes our credentials out of an error's text, since servers often quote the request.
pub struct Redactor(Vec<String>);

impl Redactor {
    /// Tokens in a URL are told from plain words by their length.
    const PATH_TOKEN_BYTES: usize = 16;
    const QUERY_TOKEN_BYTES: usize = 8;

    pub fn new<'a>(url: &Url, credentials: impl Iterator<Item = &'a str>) -> Self {
        let words = credentials.flat_map(str::split_whitespace);
        let words = words.filter(|word| !["bearer", "basic"].contains(&word.to_ascii_lowercase().as_str()));
        let mut secrets: Vec<_> = words.map(|word| word.trim_start_matches("whsec_").to_owned()).collect();
        secrets.extend(
            url.path().split('/').filter(|part| part.len() >= Self::PATH_TOKEN_BYTES).map(Into::into),
        );
        secrets.extend(url.query().map(Into::into));
        let as_sent = url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
        let values = as_sent.map(|(_, value)| value.into()).chain(url.query_pairs().map(|(_, value)| value));
        secrets.extend(values.filter(|value| value.len() >= Self::QUERY_TOKEN_BYTES).map(Into::into));
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(secrets)
    }

    /// One line, which is safe to show in a terminal.
    pub fn clean(&self, text: &str) -> String {
        let text = self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "<secret>"));
        text.replace(char::is_control, " ").trim().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(status: u16, retry_after: Option<&str>) -> Option<u64> {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2015 07:28:00 GMT").unwrap();
        match refusal(StatusCode::from_u16(status).unwrap(), retry_after, "", now) {
            Settlement::Failed { after, .. } => Some(after.as_secs()),
            _ => None,
        }
    }

    #[test]
    fn only_408_429_and_5xx_are_tried_again() {
        let retried: Vec<_> = (300..=501).filter(|status| wait(*status, None).is_some()).collect();
        assert_eq!(retried, [408, 429, 500, 501]);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_a_day() {
        for (value, seconds) in [
            ("120", 120),
            ("Wed, 21 Oct 2015 07:29:00 GMT", 60),
            ("Wed, 21 Oct 2015 07:00:00 GMT", 0),
            ("18446744073709551615", 86_400),
            ("-1", 0),
            ("soon", 0),
        ] {
            assert_eq!(wait(429, Some(value)), Some(seconds), "{value}");
        }
    }

    #[test]
    fn quoted_credentials_and_control_characters_are_not_kept() {
        let url =
            Url::parse("https://example.org/hooks/0123456789abcdefgh?v=2&sig=a%2Fb%2Fc%2Fdefg").unwrap();
        let redactor = Redactor::new(&url, ["Bearer t0ken"].into_iter());
        assert_eq!(
            redactor.clean("no /hooks/0123456789abcdefgh for Bearer t0ken\x1b[2J with a/b/c/defg\n"),
            "no /hooks/<secret> for Bearer <secret> [2J with <secret>"
        );
    }
}
