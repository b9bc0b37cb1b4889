"""The live page at /dashboard. Read `page.js` first."""
