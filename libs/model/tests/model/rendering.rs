use std::collections::HashSet;

use proptest::prelude::*;
use turnout_model::*;
use turnout_wire::Message;

use crate::support::*;

fn rendering(render: &str, cap: Option<usize>) -> Trip {
    let mut trip = Trip::under(&[simple_route(&format!("render: {{{render}}}"))]);
    trip.capabilities.max_payload = cap;
    trip
}

fn tag() -> String {
    format!("[{}]\n", alias(&[0; 32], &address("app:a"), "", "r"))
}

#[test]
fn text_is_cut_as_relayfabric_cuts_it() {
    let (tag, e) = (tag(), |count| "é".repeat(count));
    for (body, render, cap, expected) in [
        (e(10), "tag: none", Some(20), e(10)),
        (e(11), "tag: none", Some(20), e(8) + "…"),
        ("日本語".repeat(5), "tag: none", Some(20), "日本語日本…".to_owned()),
        ("😀".repeat(6), "tag: none", Some(20), "😀".repeat(4) + "…"),
        (e(11), "", Some(tag.len() + 11), format!("{tag}éééé…")),
        ("hello".to_owned(), "", Some(6), "[AP…".to_owned()),
        ("hello".to_owned(), "tag: none", Some(2), "he".to_owned()),
        (e(16), "maxChars: 16", None, tag.clone() + &e(16)),
        (e(17), "maxChars: 16", None, tag.clone() + &e(15) + "…"),
    ] {
        assert_eq!(rendering(render, cap).outcome(&text(&body)), expected);
    }
}

#[test]
fn truncation_is_reported_and_broken_json_is_not_called_json() {
    let json = Message { content_type: "application/json".into(), ..text(r#"{"level":"rising"}"#) };
    assert_eq!(rendering("tag: none", Some(18)).egress(&json), Ok(None));
    for trip in [rendering("tag: none", Some(17)), rendering("tag: none, maxChars: 17", None)] {
        let (sent, changes) = trip.egress(&json).unwrap().unwrap();
        assert_eq!(changes, Changes { truncated: true, ..Changes::default() });
        assert_eq!(sent.content_type, "text/plain; charset=utf-8");
    }
}

#[test]
fn a_body_that_is_not_text_is_a_dead_letter() {
    assert_eq!(
        rendering("tag: none", None).outcome(&Message::new(vec![b'a', 0xff])),
        "UNSUPPORTED_CAPABILITY"
    );
}

#[test]
fn an_alias_extends_relayfabrics_and_differs_by_route_key_and_application() {
    let (mesh, key) = (address("meshtastic:valley"), &[0; 32]);
    let known = alias(key, &mesh, "!a1b2c3d4", "valley-chat");
    assert!(known.starts_with("MESH-F59F") && known.len() == 17, "{known}");
    assert_eq!(alias(key, &address("meshtastic:wardens"), "!a1b2c3d4", "valley-chat"), known);
    assert_ne!(alias(key, &mesh, "!a1b2c3d4", "other"), known);
    assert_ne!(alias(&[1; 32], &mesh, "!a1b2c3d4", "valley-chat"), known);
    assert_ne!(alias(key, &address("app:a"), "ann", "r"), alias(key, &address("app:b"), "ann", "r"));
}

#[test]
fn aliases_do_not_collide_among_many_senders() {
    let source = address("p:x");
    let aliases: HashSet<_> =
        (0..20_000).map(|sender| alias(&[0; 32], &source, &sender.to_string(), "r")).collect();
    assert_eq!(aliases.len(), 20_000);
}

#[test]
fn each_removed_attachment_leaves_a_note() {
    let mut trip = Trip::under(&[
        switch("transports: [{name: p, class: satellite_internet, plugin: {}}]"),
        route("r", "app:a", "p:b", "render: {tag: none, maxChars: 16}"),
        policy("p", "rules: {maxAttachmentBytes: 10Mi}"),
    ]);
    let attachments = vec![
        file("a\n.png", "image/png", 11 << 20),
        file("b.mp4", "video/mp4", 1),
        file("c", "x/y", 11 << 20),
        file("kept", "x/y", 9 << 20),
        file("d", "x/y", 9 << 20),
    ];
    let message = Message { attachments, ..text("hi") };
    let (sent, changes) = trip.egress(&message).unwrap().unwrap();
    assert_eq!(
        sent.body,
        "hi\n[image 'a\u{fffd}.png' omitted — constrained transport]\
         \n[video 'b.mp4' omitted — constrained transport]\
         \n[dropped c: 11534336 B over 10485760 B limit]\
         \n[dropped d: 9437184 B over 16711680 B limit]"
    );
    assert_eq!(sent.attachments.iter().map(|file| &*file.filename).collect::<Vec<_>>(), ["kept"]);
    assert_eq!(changes, Changes { attachments_removed: 4, demoted: 2, ..Changes::default() });

    trip.capabilities.attachments = false;
    assert_eq!(trip.outcome(&message), format!("hi{}", "\n[attachment omitted]".repeat(5)));
}

#[test]
fn ingress_notes_join_the_text_and_count_towards_max_chars() {
    let notes = oversize_note("a", 9, 8) + &budget_note("b");
    let message = Message { headers: vec![(DROPPED_HEADER.into(), notes.into())], ..text("hi") };
    let (sent, _) = rendering("tag: none", None).egress(&message).unwrap().unwrap();
    assert_eq!(sent, text("hi\n[dropped a: 9 B over 8 B limit]\n[dropped b: cas budget exceeded]"));
    assert_eq!(rendering("tag: none, maxChars: 16", None).outcome(&message), "hi\n[dropped a: …");
}

proptest! {
    #[test]
    fn rendered_text_fits_the_cap_and_is_the_start_of_the_whole(body in "\\PC{0,40}", cap in 0..150usize) {
        let sent = rendering("", Some(cap)).outcome(&text(&body));
        let whole = tag() + &body;
        prop_assert!(sent.len() <= cap);
        prop_assert_eq!(sent == whole, whole.len() <= cap);
        prop_assert!(whole.starts_with(sent.strip_suffix('…').unwrap_or(&sent)));
    }
}
