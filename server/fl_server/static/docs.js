// The page's own address is the server's, with any prefix that a proxy adds.
const servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];
const spec = await (await fetch("openapi.json")).json();
SwaggerUIBundle({ dom_id: "#routes", spec: { ...spec, servers }, validatorUrl: null });
