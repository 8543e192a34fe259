//! A route applies to every spelling of its path, and a disabled one only to its own.

use onceward::Policy;

use crate::support::{Framework, Server, keyless, on_both};

async fn a_route_matches_every_spelling_of_its_path(framework: Framework) {
    let (required, disabled) = (|| Policy::new().key_required(true), || Policy::new().enabled(false));
    let server = Server::start(framework, |layer| {
        (layer.keys_optional().route("/payments", required()).route("/Users/{id}/Pay/", required()))
            .route("/café", required())
            .route("/public/{*rest}", disabled())
            .route("/{any}", Policy::new())
    })
    .await;
    let spellings = "/payments/ /Payments //payments /./payments /x/../payments /payments;v=1 /p%61yments \
        /public/../payments /public/%2e%2E/payments /public/..;/payments /public/..%2Fpayments /payments%2f /users/7/pay \
        /USERS/a%2Fb//pay /CAF%C3%89";
    for path in spellings.split_whitespace() {
        assert_eq!(server.send(keyless().to(path)).await.fate(), "key_missing", "{path}");
    }
    for path in ["/payment", "/payments/x", "/public/payments", "/users/pay"] {
        assert_eq!(server.send(keyless().to(path)).await.fate(), "ran", "{path}");
    }
}

async fn only_its_own_spelling_selects_a_disabled_route(framework: Framework) {
    let disabled = || Policy::new().enabled(false);
    let server = Server::start(framework, |layer| {
        layer.route("/search", disabled()).route("/files/{*rest}", disabled())
    })
    .await;
    for (paths, fate) in [
        ("/search /files/A//b;c", "ran"),
        ("/search/ /Search //search /FILES/a /files/../pay", "key_missing"),
    ] {
        for path in paths.split(' ') {
            assert_eq!(server.send(keyless().to(path)).await.fate(), fate, "{path}");
        }
    }
}

async fn routes_that_differ_only_in_spelling_keep_their_own_settings(framework: Framework) {
    let required = |required| Policy::new().key_required(required);
    let server =
        Server::start(framework, |layer| layer.route("/pay", required(true)).route("/pay/", required(false)))
            .await;
    assert_eq!(
        server.fates(["/pay", "/pay/", "/PAY"].map(|path| keyless().to(path))).await,
        ["key_missing", "ran", "key_missing"]
    );
}

on_both!(
    a_route_matches_every_spelling_of_its_path,
    only_its_own_spelling_selects_a_disabled_route,
    routes_that_differ_only_in_spelling_keep_their_own_settings,
);
