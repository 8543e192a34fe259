//! `keys release` by route and time.

use std::io::{BufRead, BufReader, Write};

use onceward::{Clock, Policy, SystemClock};
use onceward_servers::wait_until;

use crate::site::{Ran, Site, info, keys_in, lose, lose_calls, piped};

on_every_store!(
    a_bulk_release_takes_only_unknown_keys_that_match,
    a_bulk_release_touches_only_what_it_showed
);

fn a_bulk_release_takes_only_unknown_keys_that_match(site: Site) {
    let (proxy, engine) = (site.launch().start(), site.engine());
    lose(proxy.post("early").path("/pay/1"));
    let early = info(&engine, "early").claimed_at;
    wait_until("the clock has moved", || SystemClock.now() > early);
    lose(proxy.post("post").path("/pay/2"));
    lose(proxy.post("put").path("/pay/2").method("PUT"));
    lose(proxy.post("deep").path("/pay/2/refund"));
    lose_calls(&engine, Policy::new(), ["call"]);
    proxy.post("done").path("/pay/3").send().fresh(201);
    let cut = info(&engine, "post").claimed_at.to_string();

    for (flags, keys) in [
        (&["--route", "/pay/{id}"][..], &["early", "post", "put"][..]),
        (&["--route", "/pay/{*rest}", "--method", "post", "--since", &cut], &["deep", "post"]),
        (&["--route", "PUT /pay/2"], &["put"]),
        (&["--until", &cut], &["early"]),
        (&["--operation", "charge", "--since", "2 hours ago"], &["call"]),
    ] {
        assert_eq!(site.keys(&[&["--state", "unknown"], flags].concat()), keys);
    }
    site.run(&["keys", "release", "--until", "2h", "--yes"]).exits(3).says("no unknown key matches");
    site.run(&["keys", "release", "--route", "/pay", "--yes"]).exits(3);
    let outcome = site.json(&["keys", "release", "--route", "/pay/{id}", "--since", &cut, "--yes"]);
    assert_eq!(keys_in(&outcome["released"]), ["post", "put"]);
    assert_eq!(site.keys(&[]), ["call", "deep", "done", "early"]);
    proxy.post("post").path("/pay/2").send().fresh(201);
}

fn a_bulk_release_touches_only_what_it_showed(site: Site) {
    let proxy = site.launch().start();
    for key in ["same", "resolved", "lost again"] {
        lose(proxy.post(key));
    }
    let mut release =
        piped(&mut site.command(&["keys", "release", "--route", "/pay", "--json"])).spawn().unwrap();
    let (mut asked, mut prompt) = (Vec::new(), BufReader::new(release.stderr.take().unwrap()));
    prompt.read_until(b']', &mut asked).unwrap();
    let asked = String::from_utf8(asked).unwrap();
    assert!(asked.contains("lost again") && asked.contains("Release 3 keys?"), "{asked}");

    lose(proxy.post("newer"));
    site.run(&["keys", "resolve", "resolved", "--status", "200"]).exits(0);
    site.run(&["keys", "release", "lost again"]).exits(0);
    lose(proxy.post("lost again"));
    release.stdin.take().unwrap().write_all(b"Yes\r\n").unwrap();

    let outcome = Ran::from(release.wait_with_output().unwrap()).exits(4).json();
    assert_eq!(keys_in(&outcome["released"]), ["same"]);
    assert_eq!(keys_in(&outcome["left"]), ["lost again", "resolved"]);
    assert_eq!(site.keys(&[]), ["lost again", "newer", "resolved"]);
}

#[test]
fn a_bulk_release_needs_a_selection_and_a_yes() {
    let site = Site::sqlite();
    lose_calls(&site.engine(), Policy::new(), (0..250).map(|number| format!("key-{number}")));
    let answering = |input| Ran::of(&mut site.command(&["keys", "release", "--since", "1d"]), input);
    for input in [&b""[..], b"\n", b"n\n", b"yesterday\n", b"\xff\n"] {
        answering(input).exits(4).says("key-249").says("nothing was released").says("--yes");
    }
    site.run(&["keys", "release", "--yes"]).exits(2);
    site.run(&["keys", "release", "key-1", "--since", "1d", "--yes"]).exits(2);
    site.run(&["keys", "release", "--scope", "ann", "--since", "1d", "--yes"]).exits(2);
    assert_eq!(site.keys(&["--all"]).len(), 250);

    answering(b"y\n").exits(0).says("Released 250 keys.");
    assert!(site.keys(&[]).is_empty());
}
