//! The service under test on actix-web.

use actix_web::{App, HttpResponse, HttpServer, web};
use onceward_http::IdempotencyLayer;
use serde_json::Value;

use crate::app;

pub(crate) async fn serve(layer: Option<IdempotencyLayer>, port: u16) -> anyhow::Result<()> {
    let routes = || {
        let pay = async |_: web::Json<Value>| HttpResponse::Created().json(app::execute());
        App::new().route("/pay", web::post().to(pay)).route("/count", web::get().to(app::count))
    };
    let address = ("127.0.0.1", port);
    let server = match layer {
        Some(layer) => HttpServer::new(move || routes().wrap(layer.clone())).bind(address)?.run(),
        None => HttpServer::new(routes).bind(address)?.run(),
    };
    Ok(server.await?)
}
