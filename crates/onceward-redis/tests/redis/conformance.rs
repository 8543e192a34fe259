use std::sync::{Arc, LazyLock};

use onceward::store::Store;
use onceward_servers::{Redis, RedisCluster, RedisSentinel};
use onceward_testkit::{conformance, rules};

use crate::support::*;

static CLUSTER: LazyLock<RedisCluster> = LazyLock::new(RedisCluster::start);
static SHARDED: LazyLock<Redis> = LazyLock::new(Redis::start_sharded);
static SENTINEL: LazyLock<RedisSentinel> = LazyLock::new(RedisSentinel::start);

mod standalone {
    use super::*;
    conformance!(
        #[ignore = "needs redis-server"]
        open(&Redis::shared().url()).await
    );
}

mod cluster {
    use super::*;
    conformance!(
        #[ignore = "needs redis-server"]
        open(&CLUSTER.url()).await
    );
}

mod sharded {
    use super::*;
    conformance!(
        #[ignore = "needs redis-server"]
        open(&SHARDED.url()).await
    );
}

mod sentinel {
    use super::*;
    conformance!(
        #[ignore = "needs redis-server"]
        open(&SENTINEL.url()).await
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn every_rule_holds_for_a_store_that_has_been_through_a_failover() {
    let group = RedisSentinel::start();
    let store = Arc::new(open(&group.url()).await);
    serves(&store).await;
    group.hurry();
    let old = group.fail_over();
    old.restart();
    group.wait_for_rejoin(old);
    eventually(async || store.check_fitness().await.ok()).await;
    eventually(async || try_one(&store, new_id(), claim()).await.ok()).await;

    macro_rules! run {
        ($($module:ident: [$($rule:ident,)*])*) => {
            $($(rules::$rule(store.clone()).await;)*)*
        };
    }
    onceward_testkit::__with_rules!([run]);
}
