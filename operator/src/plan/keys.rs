//! A generated key's life. All its state is in the SwitchSecret's own Secret, so each step is one write.
//!
//! ```text
//! Stable --due or asked--> Distributing --every pod accepts it--> Retiring --old key idle--> Stable
//! ```

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use turnout_model::{KEYS_ENTRY, Key, RotationSpec, parse_keys, push::KeyUse};

use crate::{index::Record, kubernetes::secret_data};

const NEXT_ENTRY: &str = "next-key";
const OLD_ENTRY: &str = "old-key";
/// `STABLE`, `EXTERNAL`, or the entry of a rotation's second key. An entry that it does not name counts for
/// nothing: after a restore it belongs to another field manager, and no apply removes it.
const STAGE: &str = "turnout.dev/key-stage";
const STABLE: &str = "stable";
const EXTERNAL: &str = "external";
const ISSUED: &str = "turnout.dev/key-issued";
const ROTATED_FOR: &str = "turnout.dev/rotated-for";
const REVOKED_FOR: &str = "turnout.dev/revoked-for";
const COPY_OF: &str = "turnout.dev/copy-of";

#[derive(Debug, Clone, PartialEq)]
pub struct Ring {
    /// The key that clients are given.
    pub current: Key,
    pub issued: Timestamp,
    pub stage: Stage,
    /// The values of the annotations that were last acted on.
    rotated_for: Option<String>,
    revoked_for: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Stage {
    Stable,
    Distributing { next: Key },
    Retiring { old: Key },
}

impl Ring {
    /// A new key, and no other.
    pub fn fresh(owner: &Record, now: Timestamp) -> Self {
        let (rotated_for, revoked_for) = (owner.rotate.clone(), owner.revoke.clone());
        Self { current: generate(), issued: now, stage: Stage::Stable, rotated_for, revoked_for }
    }

    /// The keys in `secret`, unless they are revoked, a user's own, or those of a deleted namesake.
    pub fn read(owner: &Record, secret: &Value, now: Timestamp) -> Option<Self> {
        let annotation = |name: &str| secret["metadata"]["annotations"][name].as_str().map(str::to_owned);
        let mut owners = secret["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        let inherited = owners.any(|other| other["kind"] == "SwitchSecret" && other["uid"] != owner.uid);
        let revoked_for = annotation(REVOKED_FOR);
        if inherited || is_new(&owner.revoke, &revoked_for) {
            return None;
        }
        let data = secret_data(secret);
        let key = |entry: &str| parse_keys(data.get(entry)?).ok()?.into_iter().next();
        let stage = match annotation(STAGE).as_deref() {
            Some(EXTERNAL) => return None,
            Some(OLD_ENTRY) => key(OLD_ENTRY).map(|old| Stage::Retiring { old }),
            Some(NEXT_ENTRY) => key(NEXT_ENTRY).map(|next| Stage::Distributing { next }),
            _ => None,
        };
        let issued = annotation(ISSUED).and_then(|time| time.parse().ok()).unwrap_or(now);
        Some(Self {
            current: key(KEYS_ENTRY)?,
            issued,
            stage: stage.unwrap_or(Stage::Stable),
            rotated_for: annotation(ROTATED_FOR),
            revoked_for,
        })
    }

    /// Starts a rotation if one is due or asked for. During one, the next waits.
    pub fn started(mut self, owner: &Record, rotation: &RotationSpec, now: Timestamp) -> Self {
        let due = self.next_rotation(rotation).is_some_and(|due| due <= now);
        if self.stage == Stage::Stable && (due || is_new(&owner.rotate, &self.rotated_for)) {
            self.stage = Stage::Distributing { next: generate() };
            self.rotated_for = owner.rotate.clone().or(self.rotated_for);
        }
        self
    }

    /// The next stage. Only to be called when every pod accepts `self.accepted()`.
    pub fn advanced(mut self, usage: impl Fn(&Key) -> KeyUse, overlap: Duration, now: Timestamp) -> Self {
        match self.stage.clone() {
            Stage::Distributing { next } => {
                self.stage = Stage::Retiring { old: std::mem::replace(&mut self.current, next) };
                self.issued = now;
            }
            Stage::Retiring { old } => {
                let handed_over = self.issued.checked_add(overlap).is_ok_and(|end| end <= now);
                if handed_over && usage(&old).idle >= overlap {
                    self.stage = Stage::Stable;
                }
            }
            Stage::Stable => {}
        }
        self
    }

    pub fn next_rotation(&self, rotation: &RotationSpec) -> Option<Timestamp> {
        self.issued.checked_add(rotation.every?.0).ok()
    }

    /// What the pods accept, the clients' key first.
    pub fn accepted(&self) -> Vec<Key> {
        std::iter::once(&self.current).chain(self.other().map(|(_, key)| key)).cloned().collect()
    }

    pub fn secret(&self, authority: &str) -> Value {
        let mut secret = client_secret(std::slice::from_ref(&self.current), self.other(), authority);
        let stage = self.other().map_or(STABLE, |(entry, _)| entry);
        secret["metadata"]["annotations"] = super::without_blanks(
            json!({STAGE: stage, ISSUED: self.issued, ROTATED_FOR: self.rotated_for, REVOKED_FOR: self.revoked_for}),
        );
        secret
    }

    fn other(&self) -> Option<(&'static str, &Key)> {
        match &self.stage {
            Stage::Stable => None,
            Stage::Distributing { next } => Some((NEXT_ENTRY, next)),
            Stage::Retiring { old } => Some((OLD_ENTRY, old)),
        }
    }
}

/// The clients' Secret when the keys come from the user's Secret `source`.
pub fn copied_secret(source: &str, keys: &[Key], authority: &str) -> Value {
    let mut secret = client_secret(keys, None, authority);
    secret["metadata"]["annotations"] = json!({STAGE: EXTERNAL, COPY_OF: source});
    secret
}

/// What replaces `secret` if it still holds generated keys. Clients keep theirs only if `source` has it too.
pub fn handed_over(secret: &Value, source: &str, accepted: &[Key], authority: &str) -> Option<Value> {
    if secret["metadata"]["annotations"][STAGE] == EXTERNAL {
        return None;
    }
    let mut kept =
        secret_data(secret).get(KEYS_ENTRY).and_then(|text| parse_keys(text).ok()).unwrap_or_default();
    kept.retain(|key| accepted.contains(key));
    Some(copied_secret(source, &kept, authority))
}

fn client_secret(keys: &[Key], other: Option<(&'static str, &Key)>, authority: &str) -> Value {
    let line = |key: &Key| format!("{}\n", String::from_utf8_lossy(key.as_bytes()));
    let entries = [
        (KEYS_ENTRY, keys.iter().map(line).collect()),
        ("token", keys.first().map(Key::token).unwrap_or_default()),
        ("ca.crt", authority.to_owned()),
    ];
    super::secret(entries.into_iter().chain(other.map(|(entry, key)| (entry, line(key)))))
}

/// Removing an annotation asks for nothing.
fn is_new(asked: &Option<String>, done: &Option<String>) -> bool {
    asked.is_some() && asked != done
}

fn generate() -> Key {
    Key::new(hex::encode(rand::random::<[u8; 32]>())).expect("64 characters are enough for a key")
}

#[cfg(test)]
mod tests {
    use turnout_model::Span;

    use super::*;
    use crate::{index::tests::record, kubernetes::Kind, plan::owned_by};

    const HOUR: Duration = Duration::from_secs(3600);
    const DAILY: RotationSpec = RotationSpec { every: Some(Span::hours(24)), overlap: Span::hours(2) };

    fn hour(number: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + HOUR * number
    }

    fn owner() -> Record {
        record(Kind::SwitchSecret, "shop", "{}")
    }

    /// Through the Secret and back, as between two passes.
    fn stored(ring: &Ring, reader: &Record) -> Option<Ring> {
        Ring::read(reader, &owned_by(&owner(), ring.secret("ca")), hour(1000))
    }

    fn advance(ring: &Ring, idle_hours: u32, now: u32) -> Ring {
        let usage = |_: &Key| KeyUse { idle: HOUR * idle_hours, ..KeyUse::default() };
        stored(&ring.clone().advanced(usage, DAILY.overlap.0, hour(now)), &owner()).unwrap()
    }

    #[test]
    fn pods_get_a_key_before_clients_and_the_old_one_goes_only_when_idle() {
        let first = Ring::fresh(&owner(), hour(0));
        assert_eq!(first.clone().started(&owner(), &DAILY, hour(23)), first);

        let distributing = stored(&first.clone().started(&owner(), &DAILY, hour(24)), &owner()).unwrap();
        let [old, new] = distributing.accepted().try_into().unwrap();
        assert_eq!((&distributing.current, &old), (&first.current, &first.current));

        let retiring = advance(&distributing, 24, 24);
        assert_eq!(retiring.accepted(), [new.clone(), old]);
        assert_eq!(advance(&retiring, 25, 25), retiring, "clients have not had the overlap to change over");
        assert_eq!(advance(&retiring, 1, 99), retiring, "the old key was used within the overlap");
        assert_eq!(retiring.clone().started(&owner(), &DAILY, hour(99)), retiring);
        assert_eq!(advance(&retiring, 2, 26).accepted(), [new]);
    }

    #[test]
    fn each_value_of_the_annotation_rotates_once() {
        let asked = Record { rotate: Some("1".to_owned()), ..owner() };
        let started = Ring::fresh(&owner(), hour(0)).started(&asked, &DAILY, hour(1));
        assert_eq!(started.accepted().len(), 2);
        let done = advance(&advance(&started, 0, 1), 2, 3);
        for owner in [asked, owner()] {
            assert_eq!(done.clone().started(&owner, &DAILY, hour(4)).stage, Stage::Stable);
        }
    }

    #[test]
    fn revoked_inherited_and_copied_keys_are_not_taken_up() {
        let ring = Ring::fresh(&owner(), hour(0));
        let revoking = Record { revoke: Some("now".to_owned()), ..owner() };
        assert_eq!(stored(&ring, &revoking), None);
        assert!(stored(&Ring::fresh(&revoking, hour(0)), &revoking).is_some());
        assert_eq!(stored(&ring, &Record { uid: "a namesake".to_owned(), ..owner() }), None);
        assert_eq!(Ring::read(&owner(), &copied_secret("mine", &ring.accepted(), "ca"), hour(0)), None);
    }

    #[test]
    fn a_generated_key_does_not_outlive_a_change_to_an_existing_secret() {
        let ring = Ring::fresh(&owner(), hour(0));
        let emptied = handed_over(&ring.secret("ca"), "missing", &[], "ca").unwrap();
        assert_eq!(secret_data(&emptied)[KEYS_ENTRY], "");
        assert_eq!(Ring::read(&owner(), &emptied, hour(1)), None);
        assert_eq!(handed_over(&emptied, "missing", &[], "ca"), None);

        let same = handed_over(&ring.secret("ca"), "mine", &ring.accepted(), "ca").unwrap();
        assert_eq!(same["data"], ring.secret("ca")["data"]);
    }

    #[test]
    fn what_a_restore_left_in_the_secret_is_ignored() {
        let ring = Ring::fresh(&owner(), hour(0));
        let mut secret = ring.secret("ca");
        let leftover = Ring::fresh(&owner(), hour(0)).secret("ca")["data"][KEYS_ENTRY].clone();
        secret["data"][OLD_ENTRY] = leftover.clone();
        secret["data"][NEXT_ENTRY] = leftover;
        secret["metadata"]["annotations"][COPY_OF] = json!("mine");
        assert_eq!(Ring::read(&owner(), &secret, hour(1)), Some(ring));
    }
}
