//! Makes each Rust block in the README and the manual a doctest.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $module {}
    )*};
}

pages! {
    readme: "README.md",
    actix: "docs/actix.md",
    architecture: "docs/architecture.md",
    callers: "docs/callers.md",
    clients: "docs/clients.md",
    consumers: "docs/consumers.md",
    custom_stores: "docs/custom-stores.md",
    functions: "docs/functions.md",
    grpc: "docs/grpc.md",
    guarantees: "docs/guarantees.md",
    http: "docs/http.md",
    operations: "docs/operations.md",
    performance: "docs/performance.md",
    proxy: "docs/proxy.md",
    settings: "docs/settings.md",
    stores_postgres: "docs/stores-postgres.md",
    stores_redis: "docs/stores-redis.md",
    stores_sql: "docs/stores-sql.md",
    stores: "docs/stores.md",
    transactions: "docs/transactions.md",
}
